"""The one way in which the package changes others' code. Importing this imports nothing of PyTorch."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

_BEHIND: dict[tuple[int, str], SimpleNamespace] = {}  # where a forwarded function is, by its owner's id and its name


class Patches:
    """Hooks and replaced functions. They stay until `remove`, or else for good."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def wrap(self, owner: Any, name: str, around: Callable[..., Any], traceable: bool = False) -> None:
        """Replaces a function by `around(original, *args, **kwargs)`, which torch.compile skips unless `traceable`."""
        owner = _BEHIND.get((id(owner), name), owner)
        original = getattr(owner, name)
        stored = getattr(owner, "__dict__", {}).get(name, original)  # which binds as a method, also if it is C++'s

        # Through its attributes, the compiler would find the function inside a compiled one.
        @functools.wraps(original, updated=functools.WRAPPER_UPDATES if traceable else ())
        def patched(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, name, patched if traceable else sys.modules["torch"].compiler.disable(patched))
        self._undo.callback(setattr, owner, name, stored)

    def hold(self, handle: Any) -> None:
        """Takes the handle of a hook."""
        self._undo.callback(handle.remove)

    def remove(self) -> None:
        self._undo.close()


def forward_calls(module: ModuleType, name: str) -> None:
    """Lets a function's later patches reach code that has looked it up already.

    A script may import it by name, or call `backward(loss(model(x)))`, in whose middle the model is found.
    """
    behind = SimpleNamespace(**{name: getattr(module, name)})
    Patches().wrap(module, name, lambda _, /, *args, **kwargs: getattr(behind, name)(*args, **kwargs), traceable=True)
    _BEHIND[id(module), name] = behind


class _Finder:
    def __init__(self, name: str, change: Callable[[Any], None]) -> None:
        self._name, self._change, self._finding = name, change, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            Patches().wrap(spec.loader, "exec_module", self._run, traceable=True)
        return spec

    def _run(self, run: Callable[[ModuleType], None], module: ModuleType) -> None:
        run(module)
        if module.__name__ == self._name:
            self._change(module)


def when_imported(name: str, change: Callable[[Any], None]) -> None:
    """Calls `change(module)` as soon as the job has imported it, and not before."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, change))
