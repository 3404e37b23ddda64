"""What the package raises, and how it speaks."""

import contextlib
import re
import sys

_BRIEF = 240  # characters
# What could move the cursor of a terminal, or turn a line around.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")


class GradparityError(Exception):
    """The base of every error that this package raises."""


class InputError(GradparityError, ValueError):
    """An argument, a folder or a capture cannot be used. The message says what to change."""


class BadFileError(InputError):
    """A file that the user gave to the program does not fit, which only the job's own process could find."""


class RecordingError(GradparityError, RuntimeError):
    """The training loop ran, but its capture could not be completed."""


def brief(error: BaseException | None) -> str:
    """An exception in one short line, without the values of any tensor: reports are passed around."""
    text = re.sub(r"\b(tensor|array|Tensor)\(.*", r"\1(...)", str(error).strip(), flags=re.DOTALL).partition("\n")[0]
    number = r"[-+]?(?:\d*\.\d+|\d+\.|\d+)(?:e[-+]?\d+)?"
    text = re.sub(
        rf"(?:{number}[\s,\[\]]+){{7,}}{number}|(?:[-+]?\d+\.\d+(?:e[-+]?\d+)?[\s,\[\]]+){{2,}}{number}",
        "...",
        text[:2000],
    )
    return f"{type(error).__name__}: {text if len(text) <= _BRIEF else text[:_BRIEF] + '...'}"


def say(message: str) -> None:
    shown = _CONTROL.sub(lambda found: "".join(f"\\x{byte:02x}" for byte in found[0].encode()), message)
    # One write, so that the lines of several ranks do not interleave. The log may lie on the disk that is full.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"gradparity: {shown}\n")
