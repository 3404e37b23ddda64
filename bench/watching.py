"""What `gradparity watch` adds to a job."""

import json
import statistics
import sys
import timeit
from pathlib import Path
from typing import Any

from timing import PROGRAM, measure, row

STEPS, MOST = 10_000, 0.004


def watched(folder: Path, *flags: object) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    job = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    job += [Path(__file__).with_name("watched_job.py"), STEPS, 2]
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
    job, samples = watched(folder)
    seconds, usual = job["seconds"], statistics.median(job["seconds"])
    steps = [step for sample in samples for step in range(sample["first_step"], sample["last_step"] + 1)]
    sampling = sum(seconds[step] - usual for step in steps)
    between = seconds_between_samples(folder)
    share = (sampling + between * STEPS) / sum(seconds)
    row(f"{STEPS} steps of {usual * 1e3:.1f} ms", f"{share:.2%} of the time", f"{MOST:.1%}", share <= MOST)
    row(
        f"  {len(steps)} sampled steps",
        f"{sampling:.2f} s more than usual, of which the first {seconds[0] - usual:.2f} s",
    )
    row("  each of the others", f"{between * 1e6:.0f} microseconds")
    job, _ = watched(folder, "--every", 10)
    kept = sum(file.stat().st_size for file in (folder / "gradparity-watch").rglob("*"))
    row(
        "with --every 10",
        f"a rank's peak is {job['peaks'][0]} MiB after a tenth, {job['peaks'][1]} at the end; {kept >> 10} KiB kept",
    )
