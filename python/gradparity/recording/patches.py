"""Hooks and replaced functions, all of which go when the recording ends."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.hooks import RemovableHandle

from .operators import eager


class Patches:
    def __init__(self) -> None:
        self._undo = ExitStack()

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Replaces a function by `around(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        # Without its attributes, through which the compiler would find the function inside a compiled one.
        @functools.wraps(original, updated=())
        def patched(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, name, eager(patched))
        self._undo.callback(setattr, owner, name, original)

    def hold(self, handle: RemovableHandle) -> None:
        self._undo.callback(handle.remove)

    def remove(self) -> None:
        self._undo.close()
