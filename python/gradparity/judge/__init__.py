"""Calls the C++ judge and reads its report. Nothing here imports PyTorch."""

from .api import ParityError, PathLike, assert_parity, check, diff, inspect

__all__ = ["ParityError", "PathLike", "assert_parity", "check", "diff", "inspect"]
