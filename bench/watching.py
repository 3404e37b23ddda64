"""What `gradparity watch` adds to a job."""

import json
import statistics
import sys
import timeit
from pathlib import Path
from typing import Any

from timing import PROGRAM, measure, row

STEPS, MOST = 10_000, 0.004
ROWS = (2, 32)  # on a rank: a sample costs the same however long a step takes


def watched(folder: Path, rows: int, *flags: object) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    job = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    job += [Path(__file__).with_name("watched_job.py"), STEPS, rows]
    done = measure("env", "-C", folder, PROGRAM, "watch", "--json", "-", *flags, "--", *job)
    return json.loads((folder / "job.json").read_text()), json.loads(done.output)["runs"][0]["samples"]


def seconds_between_samples(folder: Path) -> float:
    """Of our own code in a step that is not sampled, which is far less than two runs of a job differ by."""
    import torch
    from gradparity.watching.spool import Spool
    from gradparity.watching.watcher import Watcher

    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(12)))  # as many tensors as the job has

    class Idle(torch.optim.Optimizer):
        def step(self, closure: Any = None) -> None:
            pass

    def loop(optimizer: Idle) -> float:
        def step() -> None:
            torch.autograd.backward([])
            optimizer.step()

        return min(timeit.repeat(step, number=1000, repeat=9)) / 1000

    plain = loop(Idle(model.parameters(), {}))
    (folder / "watch.json").write_text('{"every": 1000000, "roles": {}}')
    (folder / "steps").mkdir()
    Watcher(Spool(folder)).add_optimizer(optimizer := Idle(model.parameters(), {}))
    for _ in range(2):  # the first sample
        model(torch.ones(1, 1)).sum().backward()
        optimizer.step()
    return loop(optimizer) - plain


def cost(folder: Path) -> None:
    between = seconds_between_samples(folder)
    row("a step that is not sampled", f"{between * 1e6:.0f} microseconds")
    for rows in ROWS:
        cost_of_sampling(folder, rows, between)
    job, _ = watched(folder, ROWS[0], "--every", 10)
    kept = sum(file.stat().st_size for file in (folder / "gradparity-watch").rglob("*"))
    row(
        "with --every 10",
        f"a rank's peak is {job['peaks'][0]} MiB after a tenth, {job['peaks'][1]} at the end; {kept >> 10} KiB kept",
    )


def cost_of_sampling(folder: Path, rows: int, between: float) -> None:
    job, samples = watched(folder, rows)
    seconds, usual = job["seconds"], statistics.median(job["seconds"])
    steps = [step for sample in samples for step in range(sample["first_step"], sample["last_step"] + 1)]
    sampling = sum(seconds[step] - usual for step in steps)
    share = (sampling + between * STEPS) / sum(seconds)
    row(f"{STEPS} steps of {usual * 1e3:.1f} ms", f"{share:.2%} of the time", f"{MOST:.1%}", share <= MOST)
    row(
        f"  {len(steps)} sampled steps",
        f"{sampling:.2f} s more than usual, of which the first {seconds[0] - usual:.2f} s",
    )
