"""The smallest errors that a pass would have caught: on the quickstart, and on pretrained models with real text."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from memory import fetch
from timing import PROGRAM, ROOT, measure, row

sys.path.insert(0, str(ROOT / "tests" / "jobs"))
from checking import torchrun

TEXT = ROOT / "docs" / "tolerances.md"
DISTILGPT2, GPT2, SMOLLM2 = "distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
RUNS = [(DISTILGPT2, "fsdp=2"), (GPT2, "fsdp=2"), (SMOLLM2, "fsdp=2"), (GPT2, "tp=4"), (SMOLLM2, "tp=3")]
CHECKS = [(DISTILGPT2, "fsdp", 2), (SMOLLM2, "tp-mlp 6", 2), (SMOLLM2, "tp 6", 3)]


def runs_of(*command: object) -> list[dict[str, Any]]:
    """A run may get no verdict, but none may fail."""
    runs: list[dict[str, Any]] = json.loads(measure(*command, codes=(0, 3)).output)["runs"]
    return runs


def worst(work: str, runs: list[dict[str, Any]]) -> None:
    powers = [run.get("power", {}) for run in runs]
    fields = dict.fromkeys(field for power in powers for field, value in power.items() if isinstance(value, float))
    figures = [f"{field} {max(power.get(field) or 0 for power in powers):.1e}" for field in fields]
    row(work, ", ".join([*figures, *(f"no verdict: {run['reason']}" for run in runs if run["verdict"] != "pass")]))


def quickstart(_: Path) -> None:
    command = (PROGRAM, "run", ROOT / "scenarios" / "quickstart.json", "--json", "-")
    for precision in ("fp64", "fp32", "bf16"):
        groups = defaultdict(list)
        for run in runs_of(*command, "--precision", precision):
            groups[" with TP" if precision == "bf16" and "tp=" in run["layout"] else ""].append(run)
        for name, runs in groups.items():
            worst(precision + name, runs)


def engine(folder: Path) -> None:
    ids = folder / "ids.json"
    for model, layout in RUNS:
        measure(sys.executable, "-m", "gradparity.tokens", fetch(model), TEXT, ids)
        flags = ("--data", ids, "--layout", layout, "--precision", "bf16", "--sketch", "--json", "-")
        worst(f"run {model} under {layout}", runs_of(PROGRAM, "run", model, *flags))


def check(folder: Path) -> None:
    for model, layout, ranks in CHECKS:
        job = [
            *torchrun(str(Path(__file__).with_name("pretrained_job.py")), ranks),
            fetch(model),
            TEXT,
            *layout.split(),
        ]
        command = ("env", "-C", folder, "OMP_NUM_THREADS=1", PROGRAM, "check", "--sketch", "--json", "-")
        worst(f"check {model} under {layout} on {ranks} ranks", runs_of(*command, "--", *job))
