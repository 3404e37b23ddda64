"""The recording of a baseline, and of a later job that replays it."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from torch import nn

from ..audits.later_data import AuditLaterData
from ..capture.files import read_header
from ..capture.reader import lacks_weights
from ..capture.writer import amend_header
from ..model import peers
from ..model.sharded import ShardedModel
from ..pins.batch_norm import RestoreBatchNorms, SaveBatchNorms
from ..pins.batches import RestoreBatches, SaveBatches
from ..pins.optimizer import RestoreOptimizer
from ..pins.rng import RestoreRng, SaveRng
from ..pins.routing import RestoreRouting, SaveRouting
from ..pins.saved_inputs import SavedInputs, by_data_rank
from ..pins.setup import DescribeSetup
from ..pins.stored_inputs import read_stored_inputs, store_inputs
from ..pins.weights import RestoreWeights
from ..single_device.last_passes import LastPasses
from .job import Job
from .job_run import JobRun
from .replay_run import ReplayRun

_OF_THE_RUN = ("rank", "world_size", "mesh", "run")
_LEAST_PATIENCE = 30  # seconds


class BaselineRun(JobRun):
    """Keeps, in the capture's folder, the samples and random numbers that a later job is to be given."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        batches, self._passes = SaveBatches(self, self._store), LastPasses(self)
        self.loaders = batches.loaders
        self.pins += [batches, SaveRng(batches), SaveRouting(batches), SaveBatchNorms(batches), self._passes]
        self._began = 0.0  # the first recorded step

    def begin_step(self) -> None:
        super().begin_step()
        self._began = self._began or (time.monotonic() if self.is_recorded else 0)

    def all_have_written(self) -> None:
        """A rank that cannot repeat its passes leaves the others waiting, so each gives up after a time."""
        super().all_have_written()
        if peers.announced(self.session.destination.run, "ran_out") is not None:
            return
        patience = _LEAST_PATIENCE + 3 * (time.monotonic() - self._began)
        timer = threading.Timer(patience, lambda: self.job.tell("done", **self.status()))
        timer.daemon = True
        timer.start()
        with suppress(Exception):
            fields = {name: value for name, value in self._passes.measure().items() if value}
            for step in self.session.written if fields and self.session.mesh.rank == 0 else ():
                amend_header(self.path_of(step), self.session.destination.run, fields)
        timer.cancel()

    def _store(self, inputs: SavedInputs) -> None:
        header = read_header(self.path_of(self.session.written[0]))[0]
        store_inputs(inputs, self.job.out, {name: header[name] for name in _OF_THE_RUN})


class LaterRun(ReplayRun):
    """Its optimizer's settings, and any module beside its model, stay its own: a change to those is a real one."""

    def __init__(self, job: Job, baseline: Path) -> None:
        super().__init__(job, baseline)
        self.pins = [DescribeSetup(self)]
        if ranks := read_stored_inputs(baseline):
            self.batches = RestoreBatches(self, by_data_rank(ranks), None, self.regrouping, self.gives_samples)
            self.loaders = self.batches.loaders
            self.pins += [self.batches, *([] if "rng" in job.own else [RestoreRng(self.batches)])]
            self.pins += self.unless_own(routing=[RestoreRouting.of_batches(self.batches)])
            self.pins += [RestoreBatchNorms(self.batches), *self.unless_own(batches=[AuditLaterData(self.batches)])]
            if not self.batches.first_rank.batches:  # otherwise they come with the batches, and its own seed is audited
                self.batches.restore_first_generators()
        if not any(map(lacks_weights, self.theirs)):
            self.header |= {} if "weights" in job.own else {"copied": ["param"]}
            self.pins += self.unless_own(
                weights=[RestoreWeights(self, baseline, baseline, self.weights.compare), self.weights],
                optimizer=[RestoreOptimizer(self, baseline)] if job.start else [],
            )

    def model_of(self, root: nn.Module) -> ShardedModel:
        return self.paired_with(self.theirs, super().model_of(root), is_job=True)

    def wants_sketches(self, model: ShardedModel) -> bool:
        return self.job.sketch or any(map(lacks_weights, self.theirs))
