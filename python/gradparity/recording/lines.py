"""The line of the user's code that is running."""

import functools
import os
import sys
import sysconfig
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
