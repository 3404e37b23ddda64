"""Checks that a sharded PyTorch training step computes what one device would.

`record` writes captures from a training loop, `replay` makes the unsharded run from a sharded capture, and `diff` and
`assert_parity` judge them. `inspect` judges one capture alone. Only `record` and `replay` import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .capture.layout import Block, Split
from .errors import GradparityError, InputError, RecordingError
from .judge import ParityError, assert_parity, check, diff, inspect
from .judge.report import Finding, Power, Report, Run, TensorResult
from .releases import check_pytorch

if TYPE_CHECKING:
    from .recording import Recording, record
    from .replaying import Replay, replay

__all__ = [
    "Block",
    "Finding",
    "GradparityError",
    "InputError",
    "ParityError",
    "Power",
    "Recording",
    "RecordingError",
    "Replay",
    "Report",
    "Run",
    "Split",
    "TensorResult",
    "assert_parity",
    "check",
    "diff",
    "inspect",
    "record",
    "replay",
]

# No package may be called `record` or `replay`: importing it would replace the function.
_NEED_TORCH = {"record": "recording", "Recording": "recording", "replay": "replaying", "Replay": "replaying"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_pytorch()
    return getattr(import_module(f".{_NEED_TORCH[name]}", __name__), name)
