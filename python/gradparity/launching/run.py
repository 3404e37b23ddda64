"""One rank's recording under the launcher: begins it, and stops the job after the last step."""

import atexit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer

from ..capture.files import WHOLE_MODEL, file_name, read_header
from ..capture.patterns import Patterns
from ..capture.writer import amend_header
from ..errors import BadFileError, GradparityError, brief
from ..model.modules import wrappers
from ..model.optimizers import held_tensors
from ..model.sharded import ShardedModel
from ..pins.loaders import Loaders
from ..pins.pin import Pin, PinnedRun
from ..recording.api import Recording
from ..recording.audit import audits_header
from ..recording.destination import NewDestination
from ..recording.events import Events
from ..recording.options import Options
from ..recording.session import Session
from ..recording.step import Step
from . import ranks
from .by_hand import axes_in, placement_in
from .finder import Finder, find_blocks, other_passes, outermost_around
from .job import Job
from .names import Pairing, pair

LEAST_STEPS = 2  # a gradient that was never cleared shows in the second
MOST_ACTIVATION_BYTES = 1 << 27  # kept whole in one step, on all ranks together


class Run(PinnedRun):
    """Of the job or of its reference."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.start)
        self.job, self.own = job, job.own
        self.pairing = Pairing()  # of its names with the other run's
        self.finder = Finder(self._begin, self.failed)
        self.pins: list[Pin] = []
        self.loaders: Loaders | None = None
        self.header: dict[str, Any] = {"recorded_by": "launcher"}
        self.is_over = False
        self._events: Events | None = None
        roles = [*(axis.role for axis in axes_in(job.layout) or ()), *dict(job.roles).values()]
        self._is_pipeline = "pipeline" in roles
        self._has_looked = False  # for calls of the model that no hook would see

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.finder.add_optimizer(optimizer)
        if not self._has_looked and (tensors := held_tensors(optimizer)) and (outer := outermost_around(tensors)):
            self._has_looked, model = True, wrappers(outer)[-1]
            for name in other_passes(model):
                self.finder.follow(model, name, self._call_model)
            if self._is_pipeline:  # a schedule that is written by hand often calls its stage's `forward` itself
                self.finder.follow(outer, "forward", self._call_model)

    def _call_model(
        self, call: Callable[..., Any], again: Callable[..., Any], args: Any, kwargs: Any, part: nn.Module
    ) -> Any:
        return self._events.call_model(call, again, args, kwargs, part=part) if self._events else call(*args, **kwargs)

    def add_loader(self, iterator: Any) -> None:
        if self.loaders:
            self.loaders.add(iterator)

    def begin_step(self) -> None:
        mesh, index = self.session.mesh, self.index
        ranks.post_step(self.session.destination.run, mesh, index)
        self.job.tell("recording", step=index, mesh=mesh.describe(), waiting=index < self.start, **self.status())

    def end_step(self, step: Step) -> dict[str, Any]:
        return super().end_step(step) | self.header

    def stopped(self) -> None:
        if not self.is_over and self.session.failure is None:
            self.finish()

    def after_update(self) -> None:
        # Otherwise the next forward pass ends it.
        if self.has_enough() and self.session.optimizer_steps.have_updated_all(self.session.parameters):
            self.finish()

    def failed(self, error: Exception) -> NoReturn:
        known = isinstance(error, GradparityError)
        self.job.stop(
            "failed",
            bad_input=isinstance(error, BadFileError),
            text=str(error)
            if known
            else f"the recorder failed, perhaps on a version that it does not know: {brief(error)}",
        )

    def abandon(self, error: BaseException) -> None:
        """The job has raised, so what is left of its step says nothing."""
        self.is_over = True

    def finish(self) -> NoReturn:
        self.publish()
        if problem := ranks.wait_for_all(self.session.destination.run, self.session.mesh, self.session.written[-1]):
            self.job.stop("failed", text=problem)
        self.all_have_written()
        self.job.stop("done", **self.status())

    def cut_back(self, last: int, why: str) -> None:
        """Ends the published capture with an earlier step than planned."""
        written = self.session.written
        for index in [index for index in written if index > last]:
            self.path_of(index).unlink()
            written.remove(index)
        if last in written:
            self._append(last, "warnings", [why], {"last_step": last, "ended_early": False})

    def path_of(self, step: int) -> Path:
        return self.session.destination.folder / file_name(step, self.session.mesh.rank)

    def _append(self, step: int, field: str, items: list[Any], others: dict[str, Any]) -> None:
        """To a list in a published header."""
        listed = [*read_header(self.path_of(step))[0].get(field, ()), *items]
        amend_header(self.path_of(step), self.session.destination.run, {field: listed, **others})

    def publish(self) -> None:
        self.is_over = True
        try:
            self.session.finish(None)
            for pin in self.pins:
                pin.finish()
            if (unpinned := self.unpinned()) or self.audits:
                fields = {"unpinned": unpinned} if unpinned else {}
                self._append(self.session.written[0], "audits", audits_header(self.audits), fields)
        except Exception as error:
            self.failed(error)

    # What the two kinds of run do differently.

    def model_of(self, root: nn.Module) -> ShardedModel:
        layout = self.job.layout
        return ShardedModel(root, axes_in(layout), dict(self.job.roles), placement_in(layout), self.pairing.rename)

    def paired_with(self, headers: list[dict[str, Any]], model: ShardedModel, is_job: bool) -> ShardedModel:
        """The model under the names of the run that has these headers."""
        shapes = {parameter.name: parameter.value().layout.shape for parameter in model.parameters}
        self.pairing = pair(shapes, model.modules, headers, self.job.names, is_job)
        return model if self.pairing.is_trivial else Run.model_of(self, model.root)

    def unless_own(self, **pins: list[Pin]) -> list[Pin]:
        """Those that the user has not left out, by the name that `--own` has for them."""
        return [pin for name, each in pins.items() if name not in self.own for pin in each]

    def wants_sketches(self, model: ShardedModel) -> bool:
        raise NotImplementedError

    def attach(self, events: Events) -> None:
        """The recording's hooks are in place."""

    def status(self) -> dict[str, Any]:
        """What else the launcher is told."""
        return {}

    def status_before_the_model(self) -> dict[str, Any]:
        """The same, where the script has raised before it called its model."""
        return {}

    def unpinned(self) -> list[str]:
        """How its weights and data differed from the other run's, before it was given those."""
        return []

    def saw_save(self, content: Any) -> None:
        """The job is about to write that to a file."""

    def has_enough(self) -> bool:
        return self.index + 1 - self.start >= (self.job.steps or LEAST_STEPS)

    def all_have_written(self) -> None:
        pass

    def _begin(self, root: nn.Module, called: nn.Module) -> None:
        job, model = self.job, self.model_of(root)
        blocks = find_blocks(model.modules) if self.pairing.blocks is None else self.pairing.blocks
        options = Options(
            activations=Patterns("activations", "*" if job.every_module else [*blocks, WHOLE_MODEL]),
            sketch=self.wants_sketches(model),
            most_activation_bytes=MOST_ACTIVATION_BYTES / model.mesh.world_size,
            finds_loss=True,
            is_pinned=True,
            entry=next(named.name for named in model.modules if named.module is called),
            pools_positions=True,
            always_pools=job.saves_pins or job.candidate is not None,
            reshaping=self.pairing.reshaping,
            keeps_all_state=job.resumes is not None,
            roles=tuple(dict(job.roles)),
            placement=placement_in(job.layout),
        )
        steps = range(job.start, job.start + (job.steps or LEAST_STEPS))
        optimizers = self.finder.separate_optimizers(root)
        self.session = Session(NewDestination(job.out, False), model, optimizers, steps, options, [*self.pins, self])
        self._events = Recording(self.session).open()
        self.attach(self._events)
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        if self.is_over:
            return
        if not self.session.written and not self.session.is_updated:
            self.job.tell("failed", text=f"the job ended before an optimizer took step {self.start}", no_step=True)
        else:
            self.publish()
            self.job.tell("done", **self.status())
