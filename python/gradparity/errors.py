"""What the package raises, and how it speaks."""

import contextlib
import sys


class GradparityError(Exception):
    """The base of every error that this package raises."""


class InputError(GradparityError, ValueError):
    """An argument, a folder or a capture cannot be used. The message says what to change."""


class RecordingError(GradparityError, RuntimeError):
    """The training loop ran, but its capture could not be completed."""


def say(message: str) -> None:
    # One write, so that the lines of several ranks do not interleave. The log may lie on the disk that is full.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"gradparity: {message}\n")
