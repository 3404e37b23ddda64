"""Writes the inputs that the fuzzers start from: python -m fuzz.seeds FOLDER, from tests/."""

import json
import sys
from pathlib import Path

from capture.specified import sketched, with_contributions
from diagnose.synthetic import call, container, simulate
from report import report_samples

ROOT = Path(__file__).parents[2]
SHAPES = {"head.weight": (7, 4), "block.norm.weight": (3,)}
WEIGHTS = "param/*|grad/*|updated/*"
OPTIMIZERS = [{"name": "AdamW", "parameters": ["*"], "settings": {"lr": 1e-3}, "at": "train.py:9", "kernel": "fused"}]
OF_ANY_RUN = {
    "recorded_by": "launcher",
    "device": "cpu",
    "optimizers": OPTIMIZERS,
    "warnings": ["dropout is on"],
    "left_out": {"input/*": "the batch is no tensor"},
    "loss_scale": 1024,
    "loss_size": 5,
    "found_loss": True,
    "term_weights": [0.25, 0.5],
    "weights_in_use": "fp32",
    "classes": {"Linear": ["head"]},
    "lines": {"bypass": "train.py:3", "norm": "train.py:7", "draw": "train.py:4", "draw_state": "1"},
    "changes": [{"op": "mul_", "at": "train.py:6", "keys": ["grad/head.weight"]}],
    "setup": {"dtype": "fp32"},
    "kernels": ["mm"],
    "graph": "1",
    "logged": {"train.py:10": 4.5},
}
OF_A_REFERENCE = {
    "pins": ["weights", "batches", "gradients"],
    "own": ["rng"],
    "unpinned": ["its own weights differed"],
    "microbatches": [{"data_rank": rank, "microbatch": 0, "weight": 0.5, "terms": 80} for rank in (0, 1)],
    "noise": {"grad/head.weight": 1e-6},
    "repeat_noise": {"grad/head.weight": 1e-7},
    "repeats": True,
    "of_one_rank": ["updated_buffer/frequencies"],
    "routing": [{"module": "router", "tokens": 9, "flips": 1, "gap": 1e-7, "own": 0, "taken": 1}],
}
AUDITS = [
    {"code": "sums", "text": "a sum differs", "cause": "forward_divergence", "step": 0, "keys": ["activation/head"]},
    {"code": "waits", "text": "nothing waited", "cause": "missing_wait", "at": "train.py:5", "help": "call wait()"},
    {"code": "copies", "text": "an average stood still"},
]


def joined(reference, candidate):
    return b"--next--".join(container(*file.parts()) for file in reference.files + candidate.files)


def captures():
    """Few keys each, since the fuzzer's speed is that of the JSON parser."""
    groups = [
        "grad/*",
        "param/*|grad/*|updated/*|buffer/*",
        "grad*|clipped/*",
        "grad/h*|*loss|*tokens",
        "input/*|act*/head|grad/h*",
    ]
    trace = [call("reduce_scatter", ["flat"], keys=["grad/head.weight"]), call(axes=["tp"], dtype="bf16")]
    for kept in groups:
        for layout, precision in (("flat=2", "fp32"), ("tp=2", "bf16"), ("ddp=2", "bf16")):
            reference = simulate("", "fp64" if layout == "ddp=2" else precision, shapes=SHAPES)
            candidate = simulate(layout, precision, shapes=SHAPES, accumulation=2).set(collectives=trace[:1])
            if kept == groups[0]:
                candidate.set(collectives=trace).scale("grad/*", 2, ranks=[1])
            yield joined(reference.keep(kept), candidate.keep(kept))
    shapes = {"head.weight": (29, 24), "block.norm.weight": (3,)}
    for layout in ("flat=2", "ddp=2", "tp=2"):
        for kept in ("grad/*", "grad/h*|param/h*|updated/h*"):
            candidate = simulate(layout, shapes=shapes).set(collectives=trace[:1] if "flat" in layout else [])
            candidate = with_contributions(candidate).scale("grad/h*", 2, ranks=[1] if kept == "grad/*" else [0, 1])
            yield joined(simulate(shapes=shapes).keep(kept), sketched(candidate).keep(kept))


def launched(run, layout="", kept=WEIGHTS, steps=1, precision="fp32"):
    return simulate(layout, precision, steps, shapes=SHAPES).keep(kept).set(run=run, last_step=steps - 1, **OF_ANY_RUN)


def pinned_runs():
    """A reference that was made for its job, and a job that replayed a stored baseline."""
    caveats = [{"code": "rng", "text": "it drew other numbers"}]
    for kept, precision in ((WEIGHTS, "fp32"), ("act*/head|grad/h*|loss", "bf16")):
        for factor, of_job, of_pinned in (
            (1, {}, {"same_bits": True}),
            (2, {"inferred_layout": True}, {}),
            (2, {"audits": AUDITS}, {"caveats": caveats}),
        ):
            for is_baseline in (False, True):
                first = launched("first", "", kept, precision=precision)
                second = launched("second", "ddp=2", kept, precision=precision).scale("grad/*", factor).set(**of_job)
                pinned, other = (second, "first") if is_baseline else (first, "second")
                pinned.set(made_for=other, **OF_A_REFERENCE, **of_pinned)
                yield joined(first, second)
    crashed = launched("first", kept="").set(unrecorded={"code": "run_failed", "text": "it crashed"})
    yield joined(crashed, launched("second", "ddp=2"))


def resumed_runs():
    """The second goes on from step 1 of the first, in the same layout or another, with all its state or not."""
    state = {"generators": {"torch": "1"}, "drawn_from": ["torch"], "schedulers": ["last_epoch=1"]}
    kept = "param/h*|grad/h*|updated/h*|state/h*|input/*|loss"
    for layout, lost in (("", None), ("ddp=2", None), ("", "state/*"), ("", "buffer/*"), ("", "input/*")):
        first = launched("first", "", kept, steps=3).set(**state).set(step=1, after_save=True)
        second = launched("second", layout, kept, steps=3).steps(1, 2).set(resumes="first", **state)
        for file in first.files + second.files:
            for key in ("buffer/(saved).mean", "buffer/(beside).average"):
                file.add(key, [1, 2, 3], "fp32", shape=[3])
        for file in second.files:
            file.header.update(step=file.header["step"] - 1, last_step=1)
        yield joined(first, second.scale(lost, 2) if lost else second)


def watched_runs():
    """Steps with a gap between them, and contributions in place of a reference."""
    for factor, header in ((1, {}), (2, {}), (2, {"waiting": ["head.weight"], "open_ledger": True})):
        run = with_contributions(launched("second", "ddp=2", "grad/*|param/h*|updated/h*", steps=4).steps(0, 1, 3))
        for file in run.files:
            file.contributions = file.contributions[:1]
        run.set(**header).set(step=3, previous_step=1, ended_early=True).scale("grad/h*", factor, step=1)
        yield joined(launched("first"), run)


def reports():
    """Small ones, since each input is rendered five times."""
    passed, failed = report_samples.run(layers=1), report_samples.run(fails=True, layers=1)
    sample = {"first_step": 0, "last_step": 1, "steps": 2, "of_bound": {"balance": 0.5, "update": "Infinity"}}
    watched = passed | {"bounds": "balance", "samples": [sample], "warnings": ["an average stood still"]}
    checked = failed | {"protection": "private_view", "differences": ["dtype: bf16 in the job"]}
    undecided = passed | {"verdict": "inconclusive", "reason": "the job crashed", "reason_code": "run_failed"}
    for runs in ([passed], [watched], [checked], [passed, failed, failed, undecided]):
        yield json.dumps(report_samples.report(*runs)).encode()
    yield json.dumps(report_samples.hostile(report_samples.report(failed))).encode()
    yield (ROOT / "tests/report/format1.json").read_bytes()


def scenarios():
    for path in [*sorted(ROOT.glob("scenarios/*.json")), ROOT / "tests/scenario/format1.json"]:
        if "schema" not in path.name:
            yield json.dumps(json.loads(path.read_text())).encode()


if __name__ == "__main__":
    layouts = [b"single", b"ddp=2,fsdp=2,tp=4,sp", b" TP = 8 "]
    runs = [*captures(), *pinned_runs(), *resumed_runs(), *watched_runs()]
    for target, inputs in (("capture", runs), ("report", reports()), ("scenario", scenarios()), ("layout", layouts)):
        folder = Path(sys.argv[1], target)
        folder.mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(inputs):
            (folder / f"seed{number}").write_bytes(data)
