"""Records the steps of one sample, and drops a step that says nothing of the job."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from ..launching.dummy_passes import Witness, has_gradient
from ..model.optimizers import among, held_tensors
from ..model.sharded import ShardedModel
from ..recording.api import Recording
from ..recording.callbacks import RecorderCallbacks
from ..recording.calls import Invocation
from ..recording.destination import Destination
from ..recording.options import Options
from ..recording.session import Session
from ..recording.step import Step


@dataclass
class Progress:
    """What a sample must know of the steps before it. Optimizers are numbered from 1, and never kept alive."""

    index: int = 0  # of the next step
    numbers: WeakKeyDictionary[Optimizer, int] = field(default_factory=WeakKeyDictionary)
    last_turns: WeakKeyDictionary[Optimizer, int] = field(default_factory=WeakKeyDictionary)  # the step after the last
    threw_away: set[int] = field(default_factory=set)  # the optimizers whose last sampled step threw gradients away
    is_suspect: bool = False  # a step has just done so for the first time


class Sample(RecorderCallbacks):
    """Records from the call of the model that is under way, until its owner ends `recording`."""

    def __init__(
        self,
        progress: Progress,
        destination: Destination,
        model: ShardedModel,
        optimizers: list[Optimizer],
        options: Options,
        *,
        updated: Callable[[], None],
        written: Callable[[int], None],
        failed: Callable[[Exception], None],
    ) -> None:
        self._progress, self._updated, self._written, self._failed = progress, updated, written, failed
        self._witness = Witness([])
        self._threw_away = False  # the gradients of a pass
        self.model, self.is_updated = model, False
        steps = range(progress.index, progress.index + 1)
        self.session = Session(destination, model, optimizers, steps, options, [self], progress.index)
        self.recording = Recording(self.session)
        self.recording.open()

    def before_model(self, invocation: Invocation) -> None:
        self._threw_away = self._threw_away or self._witness.has_lost_its_gradient()

    def begin_backward(self, root: Tensor | None) -> None:
        """An optimizer that sat out the step before may be meant to get that one's gradients too."""
        session = self.session
        if session.step is None or session.life.microbatch:
            return
        for optimizer in session.optimizers:
            if self._progress.last_turns.get(optimizer, 0) < self._progress.index:
                carried = filter(has_gradient, among(session.parameters, held_tensors(optimizer)))
                session.step.left_out |= {f"balance/{each.name}": "it had a gradient already" for each in carried}

    def end_backward(self) -> None:
        self._witness = Witness(self.session.parameters)

    def after_update(self) -> None:
        session, progress = self.session, self._progress
        self.is_updated = session.optimizer_steps.have_updated_all(session.parameters)
        # A loop that skips a bad batch does so once. One that clears its gradients too early does so again.
        stepped = {progress.numbers.get(each, 0) for each in session.optimizer_steps.stepped}
        if self._threw_away and progress.threw_away.isdisjoint(stepped):
            session.drop_step()
            progress.is_suspect = True
        progress.threw_away = progress.threw_away | stepped if self._threw_away else progress.threw_away - stepped
        self._witness, self._threw_away = Witness([]), False
        self._updated()

    def end_step(self, step: Step) -> dict[str, Any]:
        self._written(self.session.life.index)
        return {"recorded_by": "launcher", "last_step": self.session.life.index}

    def failed(self, error: Exception) -> None:
        self._failed(error)
