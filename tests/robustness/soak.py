"""The body of scripts/soak."""

import argparse
import contextlib
import json
import math
import re
import sys
import tempfile
from pathlib import Path

from conftest import command_line
from robustness.jobs import PATIENCE, Job, wait_until

SCENARIO = {
    "model": {"family": "llama", "dim": 64, "layers": 1, "heads": 4, "kv_heads": 2, "ffn": 172, "vocab": 131},
    "data": {"batch": 4, "sequence": 8},
    "train": {"steps": 1},
    "precisions": ["bf16"],
    "layouts": ["ddp=2", "fsdp=2", "tp=2,sp"],
}
# One run's tensors, were they leaked, would be megabytes.
ALLOWED_KIB_PER_RUN = 64


def numbers(folder, ranks):
    """Every error, bound, loss and norm of one job. A hang or a leftover process raises."""
    command = command_line("run", "scenario.json", "--ordered-sums", "--json", "report.json", ranks=ranks)
    with Job(command, cwd=folder) as job:
        done = job.wait()
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return json.loads((folder / "report.json").read_text())["runs"]


def long_job(ranks, repeats):
    """Gives the runs made, and the sum of the processes' peak memory in KiB. Only selftest repeats a run in one job."""
    peaks = {}

    def sample():
        for pid in job.pids():
            with contextlib.suppress(OSError):
                if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
                    peaks[pid] = max(peaks.get(pid, 0), int(found[1]))
        return job.process.poll() is not None

    with Job(command_line("selftest", *["--fault", "local_clip_norm"] * repeats, ranks=ranks)) as job:
        wait_until(sample, "the job ends", patience=PATIENCE * repeats)
        done = job.wait()
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    faulty, correct = re.search(r"named (\d+)/\d+, falsely flagged 0/(\d+)", done.stdout).groups()
    # The tally has a line for each mention of the fault, and each line counts all the repeats.
    return int(faulty) // repeats + int(correct), sum(peaks.values())


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak")
    parser.add_argument("--jobs", type=int, default=200, help="jobs in a row, of three runs each")
    parser.add_argument("--runs", type=int, default=200, help="the least number of runs in the one long job")
    options = parser.parse_args()
    if options.jobs < 1 or options.runs < 100:
        parser.error("give at least 1 job and 100 runs")
    healthy = True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "scenario.json").write_text(json.dumps(SCENARIO))
        expected = numbers(folder, None)
        for backend, ranks in [("threads", None), ("mpi", 2)]:
            few, low = long_job(ranks, 1)
            many, high = long_job(ranks, math.ceil(2 * options.runs / few))
            growth = (high - low) / (many - few)
            print(f"{backend}: peak memory {low >> 10} MiB in a job of {few} runs, {high >> 10} MiB in one of {many}")
            same = sum(numbers(folder, ranks) == expected for _ in range(options.jobs))
            print(f"{backend}: {same} of {options.jobs} jobs gave the first job's numbers; none hung or left a process")
            healthy &= same == options.jobs and growth <= ALLOWED_KIB_PER_RUN
    return 0 if healthy else 1


if __name__ == "__main__":
    sys.exit(main())
