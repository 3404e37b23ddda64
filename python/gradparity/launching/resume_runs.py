"""The two runs of `check --resume`. Neither is given anything of the other's."""

import os
import threading
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from ..capture.files import read_header
from ..model.sharded import ShardedModel
from ..pins.lasting_state import RecordLastingState
from ..pins.setup import DescribeSetup
from ..recording.lifecycle import LifeCycle
from ..recording.step import Step
from .job import Job
from .run import Run
from .saves import Saves

STEPS = 3  # that are compared
_LEAST_SHARE = 0.25  # of a rank's trained elements, which a checkpoint has


class ResumedRun(Run):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.header |= {"resumes": job.resumes} if job.resumes else {}
        self._state = RecordLastingState(self)
        self.pins = [DescribeSetup(self), self._state]

    def wants_sketches(self, model: ShardedModel) -> bool:
        return True


class SavingRun(ResumedRun):
    """Records every step, since any may follow a checkpoint, and removes those that have turned out not to."""

    def __init__(self, job: Job, saves: Saves) -> None:
        super().__init__(job)
        self._saves, self._mark = saves, job.pins / "saved"  # which holds the step that follows the first
        self._after_saves: set[int] = set()  # the steps that follow one on this rank
        self._optimizers: dict[int, Optimizer] = {}

    def saw_save(self, content: Any) -> None:
        if self.is_over or self.index < self.start or threading.current_thread() is not threading.main_thread():
            return
        following = self.index + self.session.life.updated
        if following > self.start and following not in self._after_saves and self._is_checkpoint(content):
            self._after_saves.add(following)
            if not self._mark.exists():
                (scratch := self._mark.with_suffix(f".{self.session.mesh.rank}")).write_text(str(following))
                os.replace(scratch, self._mark)

    def before_update(self, optimizer: Optimizer) -> None:
        self._optimizers[id(optimizer)] = optimizer

    def end_step(self, step: Step) -> dict[str, Any]:
        return super().end_step(step) | ({"after_save": True} if self.index in self._after_saves else {})

    def status(self) -> dict[str, Any]:
        return {} if self._mark.exists() else {"unsaved": True}

    def has_enough(self) -> bool:
        """The ranks hear of a checkpoint by the end of the step that follows it."""
        return self._mark.exists() and self.index + 1 >= int(self._mark.read_text()) + max(2, self.job.steps or STEPS)

    def after_update(self) -> None:
        self._remove_early_steps()
        self.session.end_with(self.index if self.has_enough() else self.index + 1)
        super().after_update()

    def publish(self) -> None:
        self._saves.wait()
        session, has_ended = self.session, not self.has_enough()
        is_between_steps = session.life.updated
        super().publish()
        if has_ended and is_between_steps:
            self._record_last_state(session.written[-1] + 1)

    def _is_checkpoint(self, content: Any) -> bool:
        """A model, an optimizer or any other object with a state of its own counts as one."""
        leaves = tree_leaves(content)
        if any(isinstance(leaf, nn.Module) or hasattr(leaf, "load_state_dict") for leaf in leaves):
            return True
        trained = sum(
            parameter.value().values.numel() for parameter in self.session.parameters if parameter.tensor.requires_grad
        )
        return sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor)) > _LEAST_SHARE * trained

    def _remove_early_steps(self) -> None:
        """One is kept before the checkpoint, which may hold older weights than it seems to."""
        saved = int(self._mark.read_text()) if self._mark.exists() else self.index + 1
        written = self.session.written
        while written and written[0] < min(saved, self.index + 1) - 1:
            self.path_of(written.pop(0)).unlink()

    def _record_last_state(self, index: int) -> None:
        """As a step that has only begun, for a job that saves as it ends."""
        session, last = self.session, read_header(self.path_of(index - 1))[0]
        step = Step(
            self.path_of(index), LifeCycle(index), session.modules, session.parameters, session.mesh, session.options
        )
        step.begin(forward_has_run=True)
        self._state.put_into(step)
        for optimizer in self._optimizers.values():
            step.take_state(optimizer)
        header = {name: last[name] for name in ("rank", "world_size", "mesh", "run", "recorded_by")}
        step.file.publish(header | {"step": index, "after_save": index in self._after_saves})
