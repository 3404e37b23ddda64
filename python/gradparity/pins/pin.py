"""How pins follow a recording."""

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from ..recording.callbacks import RecorderCallbacks
from ..recording.calls import Call, Plan
from ..recording.session import Session
from ..recording.step import Step


class Pin:
    """Saves one thing for another run, or restores it from one. The events are those of RecorderCallbacks."""

    def __init__(self, run: "PinnedRun") -> None:
        self.run = run

    def begin_step(self) -> None:
        pass

    def step_opened(self, step: Step) -> None:
        pass

    def begin_forward(self, call: Call, plan: Plan) -> Plan:
        """`plan` is that of the pins before this one."""
        return plan

    def end_forward(self, step: Step) -> None:
        pass

    def begin_backward(self) -> None:
        pass

    def before_update(self, optimizer: Optimizer) -> None:
        pass

    def after_update(self) -> None:
        pass

    def finish(self) -> None:
        """The capture is whole."""


class PinnedRun(RecorderCallbacks):
    """Passes each event to the pins in turn, and writes what they did into the headers."""

    session: Session  # from the start of the recording on

    def __init__(self, start: int) -> None:
        self.start = start  # the first step that is recorded
        self.index = -1  # of the step under way
        self.pins: list[Pin] = []
        self.caveats: dict[str, str] = {}  # the pin's name, by the text
        self._restored: dict[str, None] = {}
        self.notes: dict[str, None] = {}

    @property
    def is_recorded(self) -> bool:
        return self.index >= self.start

    def restored(self, *names: str) -> None:
        self._restored |= dict.fromkeys(names)

    def caveat(self, pin: str, why: str) -> None:
        """What a pin could not do, so that the two runs may differ though both are right."""
        self.caveats.setdefault(why, pin)

    def note(self, texts: Iterable[str]) -> None:
        self.notes |= dict.fromkeys(texts)

    def begin_step(self, index: int) -> None:
        self.index = index
        for pin in self.pins:
            pin.begin_step()

    def step_opened(self, step: Step) -> None:
        for pin in self.pins:
            pin.step_opened(step)

    def begin_forward(self, call: Call) -> Plan:
        plan = Plan()
        for pin in self.pins:
            plan = pin.begin_forward(call, plan)
        return plan

    def end_forward(self, step: Step) -> None:
        for pin in self.pins:
            pin.end_forward(step)

    def begin_backward(self) -> None:
        for pin in self.pins:
            pin.begin_backward()

    def before_update(self, optimizer: Optimizer) -> None:
        for pin in self.pins:
            pin.before_update(optimizer)

    def after_update(self) -> None:
        for pin in self.pins:
            pin.after_update()

    def end_step(self, step: Step) -> dict[str, Any]:
        step.warnings += self.notes
        fields = {
            "pins": list(self._restored),
            "caveats": [{"code": pin, "text": why} for why, pin in self.caveats.items()],
        }
        return {name: value for name, value in fields.items() if value}
