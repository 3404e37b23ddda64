"""The life cycle of a step. This is the only place that says, or changes, where a step is.

A step opens with a forward pass. FORWARD, BACKWARD and SYNC repeat for each microbatch, and UPDATE and UPDATED for each
optimizer. A clip interrupts a phase and returns to it. The step stays open after its update until the next one begins,
since a loop may log late.
"""

from enum import Enum, auto

from ..errors import RecordingError


class Phase(Enum):
    CLOSED = auto()  # no step is open
    FORWARD = auto()
    BACKWARD = auto()
    SYNC = auto()  # after a backward pass, where a loop reduces, scales or clips by hand
    CLIP = auto()
    UPDATE = auto()
    UPDATED = auto()
    OVER = auto()  # the recording has ended


_ENDS = {Phase.CLOSED, Phase.OVER}  # an error may cut any phase short
# An optimizer that never calls its closure goes straight to UPDATED.
_BEFORE_UPDATE = {Phase.FORWARD, Phase.BACKWARD, Phase.CLIP, Phase.UPDATE, Phase.UPDATED}
_NEXT = {
    Phase.CLOSED: {Phase.FORWARD, *_ENDS},
    Phase.FORWARD: _BEFORE_UPDATE | _ENDS,
    Phase.BACKWARD: {Phase.SYNC, *_ENDS},
    Phase.SYNC: _BEFORE_UPDATE | _ENDS,
    Phase.CLIP: _ENDS,  # or back, by `end_clip`
    Phase.UPDATE: {Phase.CLIP, Phase.UPDATE, Phase.UPDATED, *_ENDS},
    Phase.UPDATED: {Phase.CLIP, Phase.UPDATE, Phase.UPDATED, *_ENDS},
    Phase.OVER: {Phase.OVER},
}


class LifeCycle:
    """Follows every step of the loop, recorded or not. `index` is the number of the last that was opened."""

    def __init__(self, first_index: int = 0) -> None:
        self.index = first_index - 1
        self._phase = self._interrupted = Phase.CLOSED
        self._updated = False
        self._backwards = self._microbatch = 0

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def trace_phase(self) -> str:
        """The phase in the format's words."""
        return "update" if self._phase is Phase.UPDATED else self._phase.name.lower()

    @property
    def microbatch(self) -> int | None:
        """Its number, in the phases that belong to one: unless it was named, that of the earlier backward passes."""
        return self._microbatch if self._phase in (Phase.FORWARD, Phase.BACKWARD, Phase.SYNC) else None

    @property
    def is_open(self) -> bool:
        return self._phase not in _ENDS

    @property
    def differentiated(self) -> bool:
        return self._backwards > 0

    @property
    def updated(self) -> bool:
        """Whether some optimizer has finished its step."""
        return self._updated

    def move(self, phase: Phase) -> None:
        if phase not in _NEXT[self._phase]:
            raise RecordingError(f"a step cannot go from {self._phase.name} to {phase.name}; events came out of order")
        if self._phase is Phase.CLOSED and phase is Phase.FORWARD:
            self.index, self._updated, self._backwards = self.index + 1, False, 0
        if phase in (Phase.FORWARD, Phase.BACKWARD):
            self._microbatch = self._backwards
        self._backwards += phase is Phase.BACKWARD
        self._updated |= phase is Phase.UPDATED
        self._interrupted, self._phase = self._phase, phase

    def name_microbatch(self, number: int) -> None:
        """For a pipeline, whose passes do not come in turn. It holds until the next pass begins."""
        self._microbatch = number

    def end_clip(self) -> None:
        if self._phase is not Phase.CLIP:
            raise RecordingError(f"a clip cannot end in {self._phase.name}; events came out of order")
        self._phase = self._interrupted
