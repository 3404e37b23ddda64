"""Counts one model's steps, and records those that are due."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from ..capture.files import file_name, new_run_id
from ..capture.patterns import Patterns
from ..errors import GradparityError, RecordingError
from ..launching.finder import Finder
from ..model.optimizers import held_tensors
from ..model.sharded import ShardedModel
from ..recording.destination import Destination
from ..recording.options import Options
from .changes import ModelChanges
from .sample import Progress, Sample
from .schedule import Schedule
from .spool import Spool

_MOST_UNJUDGED = 256  # steps on the disk
# With no reference, the optimizer's state tells nothing that the weights do not, and buffers may be a rank's own.
_NOT_NEEDED = Patterns("exclude", ["state/*", "buffer/*"])


@dataclass
class Shared:
    """By all the models of a process."""

    spool: Spool
    backwards: int = 0  # so far
    open_updates: int = 0  # an optimizer may step another
    is_recording: bool = False
    # As the first sampled pass has shown them. The ranks need each other for that, so it is not repeated.
    roles: dict[str, str] | None = None
    cuts_rows: bool | None = None


class Training:
    """A step ends with the first update after a backward pass.

    Each sampled step has a recording of its own, from its forward pass to its update. So a checkpoint or a copy of the
    model never holds a hook, and a wrapper that the job drops between two steps is really gone.
    """

    def __init__(self, shared: Shared, name: str) -> None:
        self._shared, self.name = shared, name
        self.changes = ModelChanges()
        self._finder = Finder(self._begin, self._could_not_begin, self.changes.modules_around)
        self._schedule = Schedule(shared.spool.every)
        self._progress = Progress()
        self._optimizers = 0
        self._backwards = shared.backwards
        self._sample: Sample | None = None
        self._written: deque[int] = deque(maxlen=_MOST_UNJUDGED)
        self._unsampled: set[int] = set()  # the optimizers that have stepped since they last did in a sample

    def may_own(self, optimizer: Optimizer) -> bool:
        return self.changes.holds(set(map(id, held_tensors(optimizer)))) is not False

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._progress.numbers[optimizer] = self._optimizers = self._optimizers + 1
        self._finder.add_optimizer(optimizer)

    def stepped(self, optimizer: Optimizer | None) -> None:
        """None for an update that a loss scaler skipped, or an engine made."""
        progress = self._progress
        number, is_due = progress.numbers[optimizer] if optimizer else 0, self._schedule.is_due(self.index)
        if optimizer:
            (self._unsampled.discard if is_due or self._sample else self._unsampled.add)(number)
        if self._backwards != self._shared.backwards:
            self._backwards = self._shared.backwards
            self._finder.stop()
            if self._sample is None and is_due:
                self._missed()
            progress.index += 1
            has_changed = self.changes.are_new(optimizer, number, self.index)
            self._schedule.begin(self.index, has_changed or progress.is_suspect)
            progress.is_suspect = False
            # Optimizers that take turns may have a cycle in which every sample would begin at the same place.
            if is_due and self._unsampled and not self._schedule.prolong(self.index):
                self._unsampled.clear()
        if optimizer:
            progress.last_turns[optimizer] = self.index
        if sample := self._sample:
            if sample.is_updated or sample.session.is_over:
                self._end(sample)
            elif self._schedule.is_due(self.index):  # optimizers take turns, and the next pass will end this step
                sample.session.end_with(self.index)
        self._look_if_due()

    @property
    def index(self) -> int:
        """Of the next step."""
        return self._progress.index

    def skip_to(self, index: int) -> None:
        """The other ranks have taken steps without this one."""
        self._finder.stop()
        while self.index < index:
            self._progress.index += 1
            self._schedule.begin(self.index, False)
        self._look_if_due()

    def _look_if_due(self) -> None:
        if self._sample is None and self._schedule.is_due(self.index):
            self._finder.look_again()

    def _updated_in_sample(self) -> None:
        if not self._shared.open_updates:
            self.stepped(None)

    def _missed(self) -> None:
        """The job's own modules are never called, as where one compiled function does the whole step."""
        if self.index == 0 or not self._shared.is_recording:
            self._shared.spool.failed(RecordingError(f"no call of the model was seen in step {self.index}"))

    def _could_not_begin(self, error: Exception) -> None:
        self._finder.stop()
        self._shared.spool.failed(error)

    def _begin(self, root: nn.Module, called: nn.Module) -> None:
        started, shared, schedule = time.perf_counter(), self._shared, self._schedule
        if shared.is_recording:  # another model's step is under way
            return
        model = ShardedModel(root, None, shared.spool.roles)
        model.roles, model.cuts_rows = shared.roles, shared.cuts_rows
        self.changes.follow(model.modules, self.index)
        schedule.run = schedule.run or new_run_id(model.mesh.world_size, f"watch/{self.name}")
        folder = shared.spool.folder_for(schedule.run, model.mesh.world_size)
        if len(self._written) == _MOST_UNJUDGED and (folder / file_name(self._written[0], model.mesh.rank)).exists():
            raise RecordingError(f"{_MOST_UNJUDGED} sampled steps wait for the judge; give a larger --every")
        options = Options(
            activations=Patterns("activations", ()),
            exclude=_NOT_NEEDED,
            sketch=True,
            entry=next(named.name for named in model.modules if named.module is called),
            roles=tuple(shared.spool.roles),
            follows_routing=False,
        )
        sample = Sample(
            self._progress,
            Destination(folder, schedule.run),
            model,
            self._finder.separate_optimizers(root),
            options,
            updated=self._updated_in_sample,
            written=self._written.append,
            failed=shared.spool.failed,
        )
        self._sample, shared.is_recording = sample, True
        sample.session.clock.seconds += time.perf_counter() - started

    def _end(self, sample: Sample) -> None:
        shared, session = self._shared, sample.session
        try:
            with session.clock, suppress(GradparityError):  # `failed` has been told
                sample.recording.__exit__(None, None, None)
        finally:
            self._sample, shared.is_recording = None, False
        if session.written and sample.model.mesh.rank == 0 and not self._schedule.is_due(self.index):
            shared.spool.end_sample(session.destination.folder, session.written[-1])
        shared.roles, shared.cuts_rows = sample.model.roles, sample.model.cuts_rows
        self._schedule.cost = session.clock.seconds / max(len(session.written), 1)
