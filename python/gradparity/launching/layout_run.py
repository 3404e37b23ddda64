"""One process of a job that may be sharded by hand. It stops as soon as its model is found."""

from pathlib import Path

from torch import nn

from ..model.sharded import ShardedModel
from .by_hand import infer_layout
from .job import Job
from .run import Run


class LayoutRun(Run):
    def __init__(self, job: Job, candidate: Path) -> None:
        super().__init__(job)
        self._candidate = candidate

    def model_of(self, root: nn.Module) -> ShardedModel:
        parameters = super().model_of(root).parameters
        self.job.stop("done", layout=infer_layout(self._candidate, self.job.pins, parameters))
