"""The body of scripts/soak."""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from conftest import command_line
from robustness.jobs import Job, wait_until

SCENARIO = {
    "model": {"family": "llama", "dim": 64, "layers": 1, "heads": 4, "kv_heads": 2, "ffn": 172, "vocab": 131},
    "data": {"batch": 4, "sequence": 8},
    "train": {"steps": 1},
    "precisions": ["bf16"],
}
LAYOUTS = ["ddp=2", "fsdp=2", "tp=2,sp"]
# A report keeps each run's figures. One run's tensors, were they leaked, would be ten times this.
ALLOWED_KIB_PER_RUN = 128


def start_job(folder, ranks, runs, *args):
    layouts = [LAYOUTS[index % len(LAYOUTS)] for index in range(runs)]
    (folder / "scenario.json").write_text(json.dumps({**SCENARIO, "layouts": layouts}))
    return Job(command_line("run", "scenario.json", *args, ranks=ranks), cwd=folder, stdout=subprocess.DEVNULL)


def run_job(folder, ranks, runs):
    """Gives the report's runs. A hang or a leftover process raises."""
    with start_job(folder, ranks, runs, "--json", "report.json") as job:
        done = job.wait()
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stderr}"
    return json.loads((folder / "report.json").read_text())["runs"]


def peak_kib(folder, ranks, runs):
    """The sum of the processes' peak memory, in a job that writes no report."""
    peaks = {}

    def sample():
        for pid in job.pids():
            with contextlib.suppress(OSError):
                if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
                    peaks[pid] = max(peaks.get(pid, 0), int(found[1]))
        return job.process.poll() is not None

    with start_job(folder, ranks, runs) as job:
        wait_until(sample, "the job ends")
        assert job.wait().returncode == 0
    return sum(peaks.values())


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak")
    parser.add_argument("--jobs", type=int, default=200, help="jobs in a row, of three runs each")
    parser.add_argument("--runs", type=int, default=200, help="runs in the one long job")
    options = parser.parse_args()
    few = 10 * len(LAYOUTS)
    if options.jobs < 1 or options.runs < 2 * few:
        parser.error(f"give at least 1 job and {2 * few} runs")
    healthy = True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = run_job(folder, None, len(LAYOUTS))
        for backend, ranks in [("threads", None), ("mpi", 2)]:
            start = time.monotonic()
            same_jobs = sum(run_job(folder, ranks, len(LAYOUTS)) == expected for _ in range(options.jobs))
            long = run_job(folder, ranks, options.runs)
            same_runs = sum(run == expected[index % len(LAYOUTS)] for index, run in enumerate(long))
            low, high = peak_kib(folder, ranks, few), peak_kib(folder, ranks, options.runs)
            growth = (high - low) / (options.runs - few)
            print(
                f"{backend}: {same_jobs} of {options.jobs} jobs, and {same_runs} of {options.runs} runs in one job, "
                f"gave the first job's numbers; peak memory {low >> 10} MiB after {few} runs and {high >> 10} MiB "
                f"after {options.runs} ({growth:.0f} KiB a run); no hang or leftover; {time.monotonic() - start:.0f} s",
                flush=True,
            )
            healthy &= (same_jobs, same_runs) == (options.jobs, options.runs) and growth <= ALLOWED_KIB_PER_RUN
    return 0 if healthy else 1


if __name__ == "__main__":
    sys.exit(main())
