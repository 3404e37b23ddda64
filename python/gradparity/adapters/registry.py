"""Which adapters are in use."""

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TypeVar

from .interface import Adapter

_T = TypeVar("_T")

# Each adapter's module, and the module that the job must have imported for it to be loaded. Earlier ones answer first.
_BUILT_IN = {
    "fsdp1": "torch",
    "fsdp2": "torch",
    "ddp": "torch",
    "dtensor": "torch",
    "checkpoint": "torch",
    "compile": "torch",
    "clip": "torch",
    "amp": "torch",
    "optim": "torch",
    "cuda": "torch",
    "accelerate": "accelerate.state",
    # These go by conventions that other code follows too, and import nothing of their framework.
    "transformers": "torch",
    "megatron": "torch",
    "deepspeed": "torch",
}
_added: list[Adapter] = []


def active() -> list[Adapter]:
    return [*_added, *(_load(name) for name, framework in _BUILT_IN.items() if framework in sys.modules)]


@contextmanager
def registered(adapter: Adapter) -> Iterator[None]:
    """Puts an adapter before the built-in ones while the block runs."""
    _added.insert(0, adapter)
    try:
        yield
    finally:
        _added.remove(adapter)


def first(answers: Iterable[_T | None]) -> _T | None:
    """The answer of the first adapter that has one."""
    return next((answer for answer in answers if answer is not None), None)


@functools.cache
def _load(name: str) -> Adapter:
    adapter: Adapter = import_module(f".{name}", __package__).ADAPTER
    return adapter
