"""The releases of PyTorch that the recorder runs on. scripts/releases tries the oldest and the newest."""

import re

from .errors import InputError

OLDEST = (2, 8)


def check_pytorch() -> None:
    """Call it before the recorder is imported, which fails on an older release with no word of why."""
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST:
        raise InputError(f"PyTorch {torch.__version__} is too old; gradparity needs {OLDEST[0]}.{OLDEST[1]} or later")
