"""Detection beside the pass/fail rules in use today.

These are those tools' rules re-implemented, not the tools, and the cases are of our own making: each fault of the
catalogue in its example's layout, in fp32 and bf16 where it applies, and the same runs without the fault.
"""

import json
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from timing import PROGRAM, measure
from torch import Tensor

Step = dict[str, Tensor]


def assemble(folder: Path, step: int) -> Step:
    """Whole gradients and the loss, as a gather would give them: of replicas, the lowest rank's."""
    whole: Step = {"loss": torch.zeros((), dtype=torch.float64)}
    for rank in reversed(range(len(list(folder.glob(f"step{step}.*"))))):
        with safe_open(folder / f"step{step}.rank{rank}.safetensors", "pt") as file:
            header = json.loads(file.metadata()["gradparity"])
            for entry in header["tensors"]:
                key, values = entry["key"], file.get_tensor(entry.get("data", entry["key"]))
                if key == "loss" and all(a["index"] == 0 for a in header["mesh"] if a["role"] == "tensor"):
                    whole[key] += values
                if not key.startswith(("grad/", "clipped/")):
                    continue
                extent = entry.get("extent", entry["shape"]) if "flat_offset" in entry else values.shape
                box = tuple(
                    slice(o, o + n) for o, n in zip(entry.get("offset", [0] * len(extent)), extent, strict=True)
                )
                target = whole.setdefault(key, values.new_zeros(entry["shape"]))
                flat, start = target[box].flatten(), entry.get("flat_offset", 0)
                flat[start : start + values.numel()] = values.flatten()
                target[box] = flat.view(extent)
    return whole


def every(kind: str, close: Callable[[Tensor, Tensor], object]) -> Callable[[Step, Step], bool]:
    def passes(own: Step, expected: Step) -> bool:
        keys = {key for key in own.keys() | expected.keys() if key.startswith(kind)}
        return all(key in own and key in expected and close(own[key], expected[key]) for key in keys)

    return passes


def assert_close(a: Tensor, b: Tensor) -> bool:
    try:
        torch.testing.assert_close(a, b)
    except AssertionError:
        return False
    return True


SEED = 900_003  # nothing was tuned on it
RULES = {
    "assert_close, defaults": every("grad/", assert_close),
    "8.29% on clipped gradients": every("clipped/", lambda a, b: (a - b).norm() <= 0.0829 * b.norm()),
    "cosine 0.99, max error 1e-3": every(
        "grad/", lambda a, b: (a * b).sum() >= 0.99 * a.norm() * b.norm() and (a - b).abs().max() <= 1e-3
    ),
    "loss within 5%": lambda own, expected: math.isclose(own["loss"], expected["loss"], rel_tol=0.05),
}


def flags(run: dict[str, Any], steps: int, rule: Callable[[Step, Step], bool]) -> bool:
    """A job that never finishes counts as flagged by every rule."""
    if len(run["steps"]) < steps:
        return True
    own, expected = (Path(run["captures"][side]).expanduser() for side in ("candidate", "reference"))
    return not all(rule(assemble(own, step), assemble(expected, step)) for step in range(steps))


def compare(folder: Path) -> None:
    cases: dict[str, str | None] = {}
    for fault in json.loads(measure(PROGRAM, "faults", "--json").output):
        scenario = {key: value for key, value in fault["example"].items() if key not in ("name", "expect")}
        scenario["precisions"] = sorted({*scenario["precisions"], "fp32"})
        scenario["seed"] = SEED
        cases[json.dumps(scenario)] = fault["cause"]
        cases[json.dumps(scenario | {"faults": []})] = None

    counts: Counter[tuple[str, str]] = Counter()
    for text, cause in cases.items():
        (folder / "case.json").write_text(text)
        command = (PROGRAM, "run", folder / "case.json", "--capture", folder / "captures", "--json", "-")
        report = json.loads(measure(*command, codes=(0, 1, 3)).output)
        column = "caught" if cause else "false alarms"
        for run in (run for run in report["runs"] if not run.get("refused")):
            counts["all", column] += 1
            counts["gradparity", column] += run["verdict"] == "fail"
            counts["no verdict", column] += run["verdict"] == "inconclusive"
            counts["gradparity", "named"] += bool(run["findings"]) and run["findings"][0]["cause"] == cause
            for name, rule in RULES.items():
                counts[name, column] += flags(run, report["scenario"]["train"]["steps"], rule)

    print(__doc__.split("\n\n")[1])
    print(f"{'rule':<30}{'caught':>10}{'named':>10}{'false alarms':>14}")
    faulty, correct = counts["all", "caught"], counts["all", "false alarms"]
    for name in ("gradparity", *RULES):
        cells = [
            f"{counts[name, 'caught']}/{faulty}",
            f"{counts[name, 'named']}/{faulty}",
            f"{counts[name, 'false alarms']}/{correct}",
        ]
        print(f"{name:<30}{cells[0]:>10}{cells[1]:>10}{cells[2]:>14}")
    undecided = counts["no verdict", "caught"], counts["no verdict", "false alarms"]
    print("gradparity gave no verdict on {} faulty runs and {} correct ones".format(*undecided))
