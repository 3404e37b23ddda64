"""Runs the benchmarks' sections, all or those named, and prints a row for each measurement."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import diffs
import engine
import large
import launcher
import memory
import peers
import power
import two_runs
import watching
from timing import PROGRAM


def recorder(_: Path) -> None:
    subprocess.run([sys.executable, "-B", Path(__file__).with_name("recorder.py")], check=True)


def calibration(_: Path) -> None:
    """On seeds that the noise model was not fitted to."""
    subprocess.run([PROGRAM.parents[1] / "bench" / "bench_noise", "200000", "500"], check=True)


SECTIONS: dict[str, Callable[[Path], None]] = {
    "quickstart": engine.quickstart,
    "diff": diffs.throughput,
    "diff-large": diffs.ten_times,
    "startup": diffs.startup,
    "step": engine.warm_step,
    "steps": memory.many_steps,
    "distilgpt2": memory.distilgpt2,
    "processes": memory.by_process,
    "qwen": memory.half_billion,
    "pretrained": memory.pretrained,
    "ranks": engine.many_ranks,
    "diff-ranks": diffs.many_ranks,
    "diff-tensors": diffs.many_tensors,
    "llama-70b": large.llama_70b,
    "half-billion": large.real_step,
    "peers": peers.compare,
    "power": power.quickstart,
    "power-run": power.engine,
    "power-check": power.check,
    "recorder": recorder,
    "check": launcher.cost,
    "watch": watching.cost,
    "two-runs": two_runs.growth,
    "drift": two_runs.drift,
    "calibration": calibration,
}


def main() -> int:
    names = sys.argv[1:] or list(SECTIONS)
    if unknown := [name for name in names if name not in SECTIONS]:
        print(f"unknown section {unknown[0]}; give any of {', '.join(SECTIONS)}", file=sys.stderr)
        return 2
    for name in names:
        print(f"\n== {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            SECTIONS[name](Path(folder))
    return 0


if __name__ == "__main__":
    sys.exit(main())
