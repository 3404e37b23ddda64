"""Which steps are sampled. All ranks must choose alike, and none may wait for another."""

import math
import time

from ..model import peers

_TOGETHER = 2  # steps in a sample, since a gradient that was never cleared shows by the step before
_LEAST_GAP = 16
_MOST_ADDED = 16  # steps, to a sample
_SHARE = 0.002  # of the job's time, that samples may take
_GAP_WITHOUT_STORE = 1000
_ROUND, _LAG = 32, 8  # steps: how often a rank asks whether another has changed, and how far it may be ahead of that
_FREE_CHANGES, _STEPS_PER_CHANGE = 16, 500  # for a job that changes all the time


class Schedule:
    """Without `every`, the gap between samples doubles until they take their share of the time."""

    def __init__(self, every: int | None) -> None:
        self.run = ""
        self.cost = 0.0  # seconds of the recorder's own in a sampled step
        self._every = every
        self._until = _TOGETHER
        self._planned = _LEAST_GAP
        self._since = (0, time.monotonic())  # a step, and its time
        self._changes = self._added = self._prolonged = 0

    def is_due(self, index: int) -> bool:
        return index < self._until

    def begin(self, index: int, has_changed: bool) -> None:
        """Call it for each step but the first."""
        if has_changed and self._changes < _FREE_CHANGES + index // _STEPS_PER_CHANGE:
            self._changes += 1
            self._until = index + _TOGETHER
            # A step counts only if all ranks record it, and the others may have seen no change.
            peers.announce(self.run, f"changed/{(index + _LAG) // _ROUND + 1}", 0)
        if index % _ROUND == 0 and peers.announced(self.run, f"changed/{index // _ROUND}") is not None:
            self._until = index + _TOGETHER
        if index % self._every == 0 if self._every else index == self._planned:
            self._until = index + _TOGETHER
        if index == _TOGETHER:  # the first steps are slow
            self._since = (index, time.monotonic())
        if index == self._planned + _TOGETHER and not self._every:
            self._planned += min(self._planned, self._gap(index))

    def prolong(self, index: int) -> bool:
        """Has the sample take that step too, unless it has grown too long."""
        if not self.is_due(index):
            self._added = self._added + 1 if self._prolonged == index - 1 else 1
            self._prolonged = index
            self._until = index + (self._added <= _MOST_ADDED)
        return self.is_due(index)

    def _gap(self, index: int) -> int:
        step, then = self._since
        self._since = (index, time.monotonic())
        seconds = (self._since[1] - then) / (index - step)
        own = max(_LEAST_GAP, math.ceil(_TOGETHER * self.cost / (_SHARE * seconds)))
        return int(
            peers.settle(self.run, f"gap/{index}", str(own)) or (own if peers.is_alone() else _GAP_WITHOUT_STORE)
        )
