"""The line of the user's code that is running."""

import functools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

# The folders of PyTorch and of this package.
LIBRARIES = tuple(os.path.join(folder, "") for folder in (os.path.dirname(torch.__file__), Path(__file__).parents[1]))
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")
_PACKAGES = ("site-packages", "dist-packages")


def user_line() -> str:
    """As "train.py:88": the innermost line outside installed packages, or else that of a framework. Empty if none."""
    frame: FrameType | None = sys._getframe(1)
    fallback = ""
    while frame is not None:
        path, installed = _shown(frame.f_code.co_filename)
        if path and not installed:
            return f"{path}:{frame.f_lineno}"
        fallback = fallback or (path and f"{path}:{frame.f_lineno}")
        frame = frame.f_back
    return fallback


def call_sites() -> Iterator[tuple[str, int]]:
    """The files and lines on the stack, the innermost first, without those of PyTorch and of this package."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(LIBRARIES):
            yield frame.f_code.co_filename, line


def call_site() -> tuple[str, int]:
    return next(call_sites(), ("", 0))


def shown_site() -> tuple[str, int]:
    """The same, with a path that says nothing of this machine."""
    file, line = call_site()
    return _shown(file)[0] or Path(file).name, line


def user_lines() -> tuple[str, ...]:
    """All lines on the stack that are outside installed packages."""
    shown = ((*_shown(file), line) for file, line in call_sites())
    return tuple(f"{path}:{line}" for path, installed, line in shown if not installed)


@functools.cache
def _shown(file: str) -> tuple[str, bool]:
    """The path without what is particular to a machine, and whether it is a package's. Empty for PyTorch and Python."""
    if file.startswith(("<", *LIBRARIES)):
        return "", True
    path = Path(os.path.abspath(file))
    if inside := [index for index, part in enumerate(path.parts) if part in _PACKAGES]:
        return "/".join(path.parts[inside[-1] + 1 :]), True
    if file.startswith(_STANDARD):
        return "", True
    # From above the home folder, the way down would name the user.
    try:
        here, home = Path.cwd(), Path(os.path.expanduser("~"))
    except FileNotFoundError:  # the working directory is gone
        return path.name, False
    base = home if home.is_relative_to(here) and path.is_relative_to(home) else here
    return str(path.relative_to(base)) if path.is_relative_to(base) else path.name, False
