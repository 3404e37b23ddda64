"""A run that is given another one's pins: a reference, or a job that replays a baseline."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..audits.samples import AuditSamples
from ..audits.weights import AuditWeights
from ..capture.files import list_files, read_header
from ..pins.batches import RestoreBatches
from ..pins.regrouping import Regrouping
from ..single_device.weighing import has
from .job import Job
from .run import Run


class ReplayRun(Run):
    """It has a `batches` unless the other run has left no inputs."""

    batches: RestoreBatches

    def __init__(self, job: Job, capture: Path) -> None:
        super().__init__(job)
        files = sorted(list_files(capture).items())
        self.theirs = [read_header(path)[0] for (step, _), path in files if step == job.start]  # by rank
        self.header |= {"made_for": self.theirs[0].get("run", "")} | ({"own": list(job.own)} if job.own else {})
        is_job = job.baseline is not None
        self.weights = AuditWeights(self, job.one_process or is_job, job.names is None, is_job)
        self.regrouping = Regrouping(job.plan.data_axes, job.plan.stretch, job.again)
        self.gives_samples = "batches" not in job.own and not job.plan.own_samples

    def status(self) -> dict[str, Any]:
        """What to do if the process dies. Another script may not understand the job's samples."""
        is_open = self.job.other_command and self.gives_samples and self.index <= self.start
        return {"instead": asdict(replace(self.job.plan, own_samples=True))} if is_open else {}

    def status_before_the_model(self) -> dict[str, Any]:
        """A script may rely on the size of batch that it has asked its loader for."""
        was_given = hasattr(self, "batches") and self.batches.own_seed is not None
        return {"instead": asdict(replace(self.job.plan, own_samples=True))} if was_given else {}

    def begin_backward(self, root: Tensor | None) -> None:
        """Batches that were stretched would be divided by too little, if the script names their size."""
        step, stretch = self.session.step, self.regrouping.stretch
        own = step.found_loss.roots[-1] if step and step.found_loss and stretch != 1 else None
        if step and own and (rows := step.batch.call.rows):
            sizes = [float(rows / stretch * ranks) for ranks in (1, self.regrouping.place[1])]
            if any(has(own.terms.divisors, size) for size in sizes if size > 1):
                self.caveat("batches", "its loss is divided by a constant size of the batch, which is not the job's")

    def unpinned(self) -> list[str]:
        if not self.job.other_command:
            return []
        whose, found = "the job's" if self.job.baseline else "the reference's", []
        if other := [key.removeprefix("param/") for key in self.weights.differing if key.startswith("param/")]:
            found.append(f"the weights: {len(other)} of {whose} own began with other values, such as {min(other)}")
        if hasattr(self, "batches") and AuditSamples(self.batches).has_other_samples():
            found.append(f"the data: {whose} own loader gave other samples")
        if self.regrouping.stretch != 1:
            found.append(f"the data: {whose} own step has {1 / self.regrouping.stretch} times as many rows")
        return found
