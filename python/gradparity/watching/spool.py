"""The folder through which a job's processes hand their steps to `watch`. harness/launch/spool.cpp reads it."""

import contextlib
import json
import os
from pathlib import Path

from ..errors import GradparityError, brief


class Spool:
    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / "watch.json").read_bytes())
        self.every: int | None = settings["every"]
        self.roles: dict[str, str] = settings["roles"]
        self._folder = folder
        self._has_failed = False

    @property
    def _status(self) -> Path:
        return self._folder / "status" / f"{os.uname().nodename}-{os.getpid()}"

    def enrol(self) -> None:
        new = self._folder / self._status.name
        new.write_text("watching")
        new.replace(self._status)

    def failed(self, error: Exception) -> None:
        """Opening the status empties it, which works on a full disk too, and is enough to withhold a pass."""
        if not self._has_failed:
            self._has_failed = True
            with contextlib.suppress(OSError):
                self._status.write_text(str(error) if isinstance(error, GradparityError) else brief(error), "utf-8")

    def end(self, steps: int) -> None:
        """So that the report can say how far the job went past the last sample."""
        with contextlib.suppress(OSError):
            (self._folder / "taken").write_text(str(steps))

    @staticmethod
    def end_sample(folder: Path, last_step: int) -> None:
        """The judge need not wait for a step that follows this one."""
        (folder / "sampled").write_text(str(last_step))

    def folder_for(self, run: str, ranks: int) -> Path:
        folder = self._folder / "steps" / f"{ranks}-{run}"
        folder.mkdir(exist_ok=True)
        return folder
