"""What all pins of a run share."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from ..recording.audit import Audit
from ..recording.callbacks import RecorderCallbacks
from ..recording.session import Session
from ..recording.step import Step


class Pin(RecorderCallbacks):
    """Saves one thing for another run, or restores it from one."""

    def __init__(self, run: "PinnedRun") -> None:
        self.run = run

    def finish(self) -> None:
        """The capture is whole."""


class FolderPin(Pin):
    """One that keeps its tensors in a folder, or reads them from there or from a capture."""

    def __init__(self, run: "PinnedRun", folder: Path) -> None:
        super().__init__(run)
        self._folder = folder


class PinnedRun(RecorderCallbacks):
    """Writes what the pins did into the headers, so it comes after them among a session's callbacks."""

    session: Session  # from the start of the recording on

    def __init__(self, start: int) -> None:
        self.start = start  # the first step that is recorded
        self.caveats: dict[str, str] = {}  # the pin's name, by the text
        self.audits: list[Audit] = []
        self.own: Collection[str] = ()  # the pins that the user has left out
        self.notes: dict[str, None] = {}
        self._restored: dict[str, bool] = {}

    @property
    def index(self) -> int:
        """Of the step under way."""
        return self.session.life.index if hasattr(self, "session") else -1

    @property
    def is_recorded(self) -> bool:
        return self.index >= self.start

    def restored(self, name: str, wholly: bool = True) -> None:
        self._restored[name] = wholly and name not in self.own

    def caveat(self, pin: str, why: str) -> None:
        """What a pin could not do, so that the two runs may differ though both are right."""
        if pin not in self.own:
            self.caveats.setdefault(why, pin)

    def note(self, texts: Iterable[str]) -> None:
        self.notes |= dict.fromkeys(texts)

    def end_step(self, step: Step) -> dict[str, Any]:
        step.warnings += self.notes
        caveats = [{"code": pin, "text": why} for why, pin in self.caveats.items()]
        pins = [name for name, wholly in self._restored.items() if wholly]
        return {name: value for name, value in (("pins", pins), ("caveats", caveats)) if value}
