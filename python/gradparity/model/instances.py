"""Finds the objects that a framework keeps no list of."""

import gc
from typing import TypeVar

_T = TypeVar("_T")


def instances_of(kind: type[_T]) -> list[_T]:
    """By their types alone: asking some objects for their class has effects."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
