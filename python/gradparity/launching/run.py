"""One rank's recording under the launcher: begins it, chooses its steps, and stops the job after the last."""

import atexit
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from torch import nn

from ..capture.files import WHOLE_MODEL
from ..capture.patterns import Patterns
from ..errors import GradparityError, InputError, brief
from ..model.mesh import find_mesh
from ..model.modules import walk
from ..recording.api import Recording
from ..recording.guide import Guide
from ..recording.options import Options
from ..recording.session import Session
from . import ranks
from .finder import Finder, find_blocks
from .job import Job
from .loaders import Loaders

LEAST_STEPS = 2  # a gradient that was never cleared shows in the second
MOST_STEPS = 10
MOST_WHOLE_BYTES = 1 << 30


class Run(Guide):
    """A subclass makes `loaders`."""

    loaders: Loaders

    def __init__(self, job: Job) -> None:
        self.job = job
        self.finder = Finder(self._begin, self.failed)
        self.session: Session
        self.index = -1  # of the step under way
        self.doubts: list[str] = []
        self._notes: list[str] = []
        self._stepped: set[int] = set()  # the optimizers that took a recorded step
        self._moved = self._over = False

    @property
    def is_recorded(self) -> bool:
        return self.index >= self.job.start

    def doubt(self, why: str) -> None:
        """Something that may make the two runs differ by right."""
        if why not in self.doubts:
            self.doubts.append(why)

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def begin_step(self, index: int) -> None:
        self.index = index
        ranks.post_step(self.session.run, self.session.mesh, index)
        self.job.tell("recording", step=index, mesh=self.session.mesh.describe(), waiting=not self.is_recorded)

    def after_update(self) -> None:
        session, count = self.session, self.index + 1 - self.job.start
        self._moved |= session.step is not None and session.step.has_moved_weights()
        self._stepped.update(map(id, session.turns.stepped if session.step else ()))
        shown = count >= LEAST_STEPS and self._moved and self._stepped.issuperset(map(id, session.optimizers))
        enough = count >= self.job.steps if self.job.steps else count >= MOST_STEPS or shown
        if not self.job.steps:
            session.end_with(self.index if enough else self.index + 1)
        # Otherwise the next forward pass ends it.
        if enough and session.turns.have_updated_all(session.parameters):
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

    def leave(self) -> None:
        """Called once the capture is whole."""

    def _begin(self, model: nn.Module, called: nn.Module) -> None:
        job, modules = self.job, walk(model)
        blocks = find_blocks(modules)
        options = Options(
            include=Patterns("include", "*").of_keys(),
            exclude=Patterns("exclude", ()).of_keys(),
            activations=Patterns("activations", "*" if job.finer else [*blocks, WHOLE_MODEL]),
            placement=None,
            precision={},
            data_reduction=None,
            row_dim=0,
            launched=True,
            entry=next(named.name for named in modules if named.module is called),
            always_folds=job.feeds or job.candidate is not None,
            input_gradients=job.finer,
            roles=tuple(dict(job.roles)),
        )
        steps = range(job.start, job.start + (job.steps or LEAST_STEPS))
        optimizers = self.finder.separate_optimizers(model)
        session = self.session = Session(
            job.out,
            model,
            optimizers,
            steps,
            options,
            lambda named, specs: find_mesh(named, specs, None, dict(job.roles)),
        )
        if job.one_process and session.mesh.world_size > 1:
            raise InputError(
                f"the command still starts {session.mesh.world_size} ranks, by a launcher that cannot be told otherwise"
            )
        size = _whole_bytes(session) * len(steps)
        too_large = not job.sketch and job.candidate is None and size > MOST_WHOLE_BYTES
        session.options, session.guide = replace(options, sketch=job.sketch or too_large), self
        if too_large:
            self.note(f"it kept sketches, since whole tensors would have taken about {size / 2**30:.1f} GiB")
        Recording(session, overwrite=False).__enter__()
        session.on_done = self._then(session.on_done)
        atexit.register(self._at_exit)

    def _then(self, remove_hooks: Callable[[], None]) -> Callable[[], None]:
        def done() -> None:
            remove_hooks()
            if not self._over:
                self._finish()

        return done

    def _publish(self) -> dict[str, Any]:
        self._over = True
        try:
            self.session.finish(None)
            self.leave()
        except Exception as error:
            self.failed(error)
        return {"doubts": self.doubts, "notes": self._notes}

    def _finish(self) -> NoReturn:
        fields = self._publish()
        if problem := ranks.wait_for_all(self.session.run, self.session.mesh, self.session.written[-1]):
            self.job.stop("failed", text=problem)
        self.job.stop("done", **fields)

    def _at_exit(self) -> None:
        if self._over:
            return
        if not self.session.written and not self.session.is_updated:
            self.job.tell("failed", text=f"the job ended before an optimizer took step {self.job.start}")
        else:
            self.job.tell("done", **self._publish())


def _whole_bytes(session: Session) -> int:
    """Of one step on all ranks, from what they all know alike: six tensors for a trained weight, two for another."""
    layouts = [(parameter.value().layout, parameter.tensor.requires_grad) for parameter in session.parameters]
    copies = session.mesh.world_size if all(layout.is_whole for layout, _ in layouts) else 1
    size = copies * sum(4 * math.prod(layout.shape) * (6 if trained else 2) for layout, trained in layouts)
    mesh = session.mesh
    if mesh.size("pipeline") == 1:
        return size
    # Stages differ, so the first speaks for all.
    shared = ranks.size_of_first(mesh, size if copies > 1 else size * mesh.size("pipeline"))
    return MOST_WHOLE_BYTES + 1 if shared is None else shared
