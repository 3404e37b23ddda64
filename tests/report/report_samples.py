"""Reports written by hand, to render without running anything."""

import random

STAGES = ["structure", "state", "data", "forward", "loss", "gradients", "clipping", "update"]
WEIGHTS = ["attn.wq", "attn.wk", "attn.q_norm", "attn.k_norm", "mlp.up"]
HOSTILE = (
    "</script><img src=x onerror=\"document.title='taken'\"> ]]> <!-- a|b `c` [d](e) *f* {{data}} & \x1b[31m\x00\n# g"
)
BIDI = "\u202e\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u2066\u2067\u2068\u2069"


def run(layout="fsdp=2,tp=2", precision="bf16", *, fails=False, layers=2):
    """A run on four ranks. If it fails, the q and k norms were never summed over tp."""
    draw = random.Random(0)
    keys = [f"grad/layers.{layer}.{name}.weight" for layer in range(layers) for name in WEIGHTS]
    blamed = [key for key in keys if fails and "_norm" in key]
    tensors = [{"step": 0, "key": key, "error": draw.randint(5, 30) / 1000, "bound": 0.08, "ok": True} for key in keys]
    for tensor in tensors:
        if fails and "_norm" in tensor["key"]:
            tensor.update(error=0.9, ok=False, rank_errors=[0.9, 0.3, 0.9, "NaN"])
    finding = {
        "cause": "missing_sync",
        "step": 0,
        "stage": "gradients",
        "axis": "tp",
        "message": f"{len(blamed)} gradients were never summed over axis tp",
        "tensors": blamed,
        "notes": ["the 2 replicas differ; their sum matches the reference (error 2.1e-2, bound 7.9e-2)"],
        "help": "a replicated weight that sees only local heads or positions needs an all-reduce (sum) over tp",
        "evidence": {"error": 0.021, "bound": 0.079},
        "collectives": [
            {"ranks": [0, 1, 2, 3], "op": "reduce_scatter", "reduce": "sum", "dtype": "fp32", "axes": ["fsdp"]}
        ],
        "consequences": 8,
    }
    scalars = {"losses": [4.8, 4.8, 4.9, 4.9], "tokens": [90, 90, 70, 70], "grad_norms": [1.5, 1.4, 1.5, "Infinity"]}
    return {
        "layout": layout,
        "precision": precision,
        "verdict": "fail" if fails else "pass",
        "findings": [finding] if fails else [],
        "notes": [],
        "bounds": "measured",
        "checked": STAGES,
        "unchecked": [{"stage": "backward", "reason": "no module's gradients were captured"}],
        "power": {"overall": 0.1, "scale": 0.008, "weakest": 0.2, "weakest_tensor": keys[0]},
        "overrides": [],
        "mesh": [{"name": "fsdp", "role": "data", "size": 2}, {"name": "tp", "role": "tensor", "size": 2}],
        "places": [[0, 0], [0, 1], [1, 0], [1, 1]],
        "steps": [{"step": 0, "loss": 4.84, "reference_loss": 4.85, "reference_grad_norm": 1.6, **scalars}],
        "tensors": tensors,
    }


def report(*runs):
    return {
        "format": 1,
        "verdict": "fail" if any(each["verdict"] == "fail" for each in runs) else "pass",
        "name": "sample",
        "command": "gradparity run sample.json",
        "notes": [],
        "versions": {"gradparity": "0.1.0"},
        "scenario": {"model": {"family": "llama"}},
        "runs": list(runs),
    }


def sweep():
    layouts = ["single", "ddp=4", "fsdp=4", "ddp=2,fsdp=2", "tp=4", "tp=4,sp", "fsdp=2,tp=2,sp"]
    runs = [run(layout, dtype, fails="tp" in layout) for layout in layouts for dtype in ("fp64", "fp32", "bf16")]
    return report(*runs) | {"notes": ["ddp and fsdp pass; every layout with tp fails"]}


def hostile(value, key=None, text=HOSTILE):
    """The report with the text in every string that a user or a capture can choose."""
    if isinstance(value, dict):
        return {name: hostile(member, name, text) for name, member in value.items()}
    if isinstance(value, list):
        return [hostile(member, key, text) for member in value]
    fixed = key in ("verdict", "role", "dtype", "bounds") or value in ("NaN", "Infinity")
    return value + text if isinstance(value, str) and not fixed else value
