"""One rank's recording under the launcher: begins it, chooses its steps, and stops the job after the last."""

import atexit
import math
from pathlib import Path
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer

from ..capture.files import WHOLE_MODEL, list_files, read_header
from ..capture.patterns import Patterns
from ..errors import GradparityError, InputError, brief
from ..model.modules import batch_norms
from ..model.sharded import ShardedModel
from ..pins.batch_norm import RestoreBatchNorms, SaveBatchNorms
from ..pins.batches import RestoreBatches, SaveBatches
from ..pins.optimizer import RestoreOptimizer, SaveOptimizer
from ..pins.pin import Pin, PinnedRun
from ..pins.rng import RestoreRng, SaveRng
from ..pins.routing import RestoreRouting, SaveRouting
from ..pins.settings import RestoreSettings
from ..pins.weights import RestoreWeights, SaveWeights
from ..recording.api import Recording
from ..recording.destination import NewDestination
from ..recording.options import Options
from ..recording.session import Session
from ..recording.step import Step
from . import ranks
from .finder import Finder, find_blocks
from .job import Job

LEAST_STEPS = 2  # a gradient that was never cleared shows in the second
MOST_STEPS = 10
MOST_WHOLE_BYTES = 1 << 30


class Run(PinnedRun):
    """Of the job, which saves its pins if a reference will follow, or of that reference, which restores them."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.start)
        self.job = job
        self._finder = Finder(self._begin, self.failed)
        self.pins: list[Pin] = []
        self._batches: SaveBatches | RestoreBatches | None = None
        self._stepped: set[int] = set()  # the optimizers that took a recorded step
        self._moved = self._over = False
        self._header: dict[str, Any] = {"recorded_by": "launcher"}
        weights, optimizer = job.pins / "weights", job.pins / "optimizer"
        if job.candidate:
            theirs = read_header(min(list_files(Path(job.candidate)).values()))[0]
            self._header |= {"made_for": theirs["run"], "copied": ["param"]}
            self._batches = batches = RestoreBatches(self, job.pins, job.in_turn, lambda: job.stop("again"))
            self.pins = [batches, RestoreWeights(self, weights), RestoreOptimizer(self, optimizer)]
            self.pins += [RestoreSettings(self, Path(job.candidate), notes_rate=True), RestoreRng(batches)]
            self.pins += [RestoreRouting.of_batches(batches), RestoreBatchNorms(batches)]
        elif job.saves_pins:
            self._batches = saved = SaveBatches(self, job.pins)
            self.pins = [saved, SaveWeights(self, weights), SaveOptimizer(self, optimizer)]
            self.pins += [SaveRng(saved), SaveRouting(saved), SaveBatchNorms(saved)]

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._finder.add_optimizer(optimizer)

    def add_loader(self, iterator: Any) -> None:
        if self._batches:
            self._batches.loaders.add(iterator)

    def begin_step(self) -> None:
        mesh, index = self.session.mesh, self.index
        ranks.post_step(self.session.destination.run, mesh, index)
        self.job.tell("recording", step=index, mesh=mesh.describe(), waiting=index < self.start)

    def end_step(self, step: Step) -> dict[str, Any]:
        if not self.job.candidate and step.mesh.size("data", "pipeline") > 1:
            names = batch_norms(step.modules)[:1]
            self.note(f"{name} normalises over each rank's own batch, which is taken as intended" for name in names)
        return super().end_step(step) | self._header

    def stopped(self) -> None:
        if not self._over and self.session.failure is None:
            self._finish()

    def after_update(self) -> None:
        session, count = self.session, self.index + 1 - self.job.start
        self._moved |= session.step is not None and session.step.has_moved_weights()
        self._stepped.update(map(id, session.optimizer_steps.stepped if session.step else ()))
        shown = count >= LEAST_STEPS and self._moved and self._stepped.issuperset(map(id, session.optimizers))
        enough = count >= self.job.steps if self.job.steps else count >= MOST_STEPS or shown
        if not self.job.steps:
            session.end_with(self.index if enough else self.index + 1)
        # Otherwise the next forward pass ends it.
        if enough and session.optimizer_steps.have_updated_all(session.parameters):
            self._finish()

    def failed(self, error: Exception) -> NoReturn:
        known = isinstance(error, GradparityError)
        self.job.stop(
            "failed",
            text=str(error)
            if known
            else f"the recorder failed, perhaps on a version that it does not know: {brief(error)}",
        )

    def abandon(self) -> None:
        """The job has raised, so what is left of its step says nothing."""
        self._over = True

    def _begin(self, root: nn.Module, called: nn.Module) -> None:
        job, roles = self.job, dict(self.job.roles)
        model = ShardedModel(root, None, roles)
        if job.one_process and model.mesh.world_size > 1:
            raise InputError(
                f"the command still starts {model.mesh.world_size} ranks, by a launcher that cannot be told otherwise"
            )
        steps = range(job.start, job.start + (job.steps or LEAST_STEPS))
        size = _whole_bytes(model) * len(steps)
        too_large = not job.sketch and job.candidate is None and size > MOST_WHOLE_BYTES
        if too_large:
            self.note([f"the capture has sketches, since whole tensors would have taken about {size / 2**30:.1f} GiB"])
        options = Options(
            activations=Patterns(
                "activations", "*" if job.every_module else [*find_blocks(model.modules), WHOLE_MODEL]
            ),
            sketch=job.sketch or too_large,
            finds_loss=True,
            is_pinned=True,
            entry=next(named.name for named in model.modules if named.module is called),
            pools_positions=True,
            always_pools=bool(self.pins),
            input_gradients=job.every_module,
            roles=tuple(roles),
        )
        destination = NewDestination(job.out, overwrite=False)
        self.session = Session(
            destination, model, self._finder.separate_optimizers(root), steps, options, [*self.pins, self]
        )
        Recording(self.session).open()
        atexit.register(self._at_exit)

    def _publish(self) -> None:
        self._over = True
        try:
            self.session.finish(None)
            for pin in self.pins:
                pin.finish()
        except Exception as error:
            self.failed(error)

    def _finish(self) -> NoReturn:
        self._publish()
        if problem := ranks.wait_for_all(self.session.destination.run, self.session.mesh, self.session.written[-1]):
            self.job.stop("failed", text=problem)
        self.job.stop("done")

    def _at_exit(self) -> None:
        if self._over:
            return
        if not self.session.written and not self.session.is_updated:
            self.job.tell("failed", text=f"the job ended before an optimizer took step {self.job.start}", no_step=True)
        else:
            self._publish()
            self.job.tell("done")


def _whole_bytes(model: ShardedModel) -> int:
    """Of one step on all ranks, from what they all know alike: six tensors for a trained weight, two for another."""
    layouts = [(parameter.value().layout, parameter.tensor.requires_grad) for parameter in model.parameters]
    copies = model.mesh.world_size if all(layout.is_whole for layout, _ in layouts) else 1
    size = copies * sum(4 * math.prod(layout.shape) * (6 if trained else 2) for layout, trained in layouts)
    mesh = model.mesh
    if mesh.size("pipeline") == 1:
        return size
    # Stages differ, so the first speaks for all.
    shared = ranks.size_of_first(mesh, size if copies > 1 else size * mesh.size("pipeline"))
    return MOST_WHOLE_BYTES + 1 if shared is None else shared
