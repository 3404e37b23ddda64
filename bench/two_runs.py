"""Comparisons of two runs: their cost at ten times the parameters, and a baseline under another PyTorch."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

from timing import PROGRAM, ROOT, measure, row

sys.path.insert(0, str(ROOT / "tests" / "jobs"))
from checking import torchrun

WIDTHS = {"3.2": 512, "32": 1620}  # by millions of parameters


def job(switches: str, ranks: int = 2, python: str = sys.executable) -> list[str]:
    command: list[str] = torchrun(f"switches.py {switches}", ranks, python)
    return command


def growth(folder: Path) -> None:
    """The memory is that of the largest process."""
    commands = {
        "check --reference": ["check", "--sketch", "--reference", shlex.join(job("")), "--", *job("--fsdp")],
        "record": ["record", "--sketch", "--overwrite", "--out", "baseline", "--", *job("")],
        "check --baseline": ["check", "--baseline", "baseline", "--", *job("--fsdp")],
        "check --resume": ["check", "--resume", shlex.join(job("--save 2 --resume")), "--", *job("--save 2")],
    }
    for millions, width in WIDTHS.items():
        there = ["env", "-C", folder, "OMP_NUM_THREADS=1", f"WIDTH={width}"]
        runs = {"three plain steps": job("--steps 3")} | {name: [PROGRAM, *words] for name, words in commands.items()}
        for name, command in runs.items():
            taken = measure(*there, *command)
            row(
                f"{millions} million parameters, {name}",
                f"{taken.cpu_seconds:.0f} s of CPU, {taken.peak_bytes >> 20} MiB",
            )
        row("its baseline", f"{sum(file.stat().st_size for file in (folder / 'baseline').rglob('*')) / 2**20:.1f} MiB")


def drift(folder: Path) -> None:
    """$OTHER_PYTHON, which has another release of PyTorch, records with one thread. This one replays with two."""
    other = shutil.which(os.environ.get("OTHER_PYTHON", ""))
    if other is None:
        return row("drift", "not measured; set OTHER_PYTHON to a Python with another release of PyTorch")
    there, switches = ["env", "-C", folder, "WIDTH=256"], "--dropout --noise --kernel"
    record = [PROGRAM, "record", "--sketch", "--out", "baseline", "--", *job(f"{switches} own", 2, other)]
    measure(*there, "OMP_NUM_THREADS=1", *record)
    for kernel, code in (("own", 0), ("wrong", 1)):
        check = [PROGRAM, "check", "--json", "-", "--baseline", "baseline", "--", *job(f"{switches} {kernel}")]
        [run] = json.loads(measure(*there, "OMP_NUM_THREADS=2", *check, codes=(code,)).output)["runs"]
        found = run["findings"][0]["message"] if code else f"passes, and would catch {run['power']['weakest']:.1e}"
        row(f"with the {kernel} kernel", f"{found} ({'; '.join(run['differences'])})")
    return None
