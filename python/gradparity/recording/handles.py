"""Finds collectives that nobody waited for, from the calls alone: recording may well hide the race itself."""

import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..model.tensors import byte_range
from ..patching import Patches
from .audit import Audit
from .lines import user_line
from .trace import MOST_SCALARS

# The methods of a process group, whose first argument receives the result.
_METHODS = (
    *("allreduce", "allreduce_coalesced", "reduce", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    *("broadcast", "allgather", "_allgather_base", "all_gather_single", "barrier"),
)
_WAITS = ("wait", "get_future", "synchronize", "block_current_stream")


@dataclass
class _Pending:
    handle: weakref.ref[Any]
    group: dist.ProcessGroup
    method: str
    results: list[Tensor]
    at: str
    thread: int

    def overlaps(self, tensors: list[Any]) -> bool:
        own = [span for span in map(byte_range, self.results) if span]
        spans = (byte_range(tensor) for tensor in tensors if isinstance(tensor, Tensor))
        return any(span and span.start < each.stop and each.start < span.stop for span in spans for each in own)


class Handles:
    """Of one step."""

    def __init__(self, step: int) -> None:
        self._step, self._patches = step, Patches()
        self._pending: list[_Pending] = []
        self._found: dict[str, Audit] = {}  # by line

    def watch(self) -> None:
        for name in _METHODS:
            if hasattr(dist.ProcessGroup, name):
                self._patches.wrap(dist.ProcessGroup, name, partial(self._start, name))
        for name in (name for name in _WAITS if hasattr(dist.Work, name)):
            self._patches.wrap(dist.Work, name, self._wait)
        self._patches.wrap(dist.Work, "is_completed", self._poll)
        self._patches.wrap(torch.cuda, "synchronize", self._wait_for_device)

    def close(self) -> None:
        self._patches.remove()

    def use(self, tensors: list[Any], by: str = "") -> None:
        """The back end's own threads work on them too."""
        for pending in [each for each in self._pending if each.thread == threading.get_ident()]:
            if pending.overlaps(tensors):
                self._add(pending, f"nothing waits for an asynchronous collective before {by or user_line()} uses it")

    def observe(self, arguments: dict[str, Any]) -> None:
        if self._pending:
            self.use(tree_leaves(arguments))

    def audits(self) -> Iterator[Audit]:
        """At the step's end. A handle that is still held may yet be waited for."""
        for pending in [each for each in self._pending if each.handle() is None and "reduce" in each.method]:
            is_large = sum(result.numel() for result in pending.results) > MOST_SCALARS
            self._add(pending, "the handle of an asynchronous reduction is dropped, so nothing waits for it", is_large)
        return iter(self._found.values())

    def _add(self, pending: _Pending, text: str, is_fault: bool = True) -> None:
        audit = Audit("wait", text, "missing_wait" if is_fault else "", self._step, pending.at)
        self._found.setdefault(pending.at, audit)
        self._forget(lambda each: each is pending)

    def _forget(self, is_over: Callable[[_Pending], bool]) -> None:
        self._pending = [each for each in self._pending if not is_over(each)]

    def _start(self, method: str, start: Callable[..., Any], group: dist.ProcessGroup, *a: Any, **k: Any) -> Any:
        handle = start(group, *a, **k)
        if handle is None:  # NCCL has put it on the caller's stream
            self._forget(lambda each: each.group is group)
        elif group.size() > 1:
            results = [leaf for leaf in tree_leaves(a[:1]) if isinstance(leaf, Tensor)]
            pending = _Pending(weakref.ref(handle), group, method, results, user_line(), threading.get_ident())
            self._pending.append(pending)
        return handle

    def _wait(self, wait: Callable[..., Any], handle: Any, *args: Any, **kwargs: Any) -> Any:
        """A GPU runs a group's collectives in order, and a barrier follows all others."""
        place = next((place for place, each in enumerate(self._pending) if each.handle() is handle), None)
        if place is None:  # as of several that were coalesced
            self._forget(_is_on_device)
        else:
            own, earlier = self._pending[place], self._pending[:place]
            over = [each for each in earlier if each.group is own.group]
            over = [own, *(each for each in over if own.method == "barrier" or _is_on_device(each))]
            self._forget(lambda each: any(each is other for other in over))
        return wait(handle, *args, **kwargs)

    def _poll(self, is_completed: Callable[[Any], bool], handle: Any) -> bool:
        return is_completed(handle) and bool(self._wait(lambda _: True, handle))

    def _wait_for_device(self, synchronize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._forget(_is_on_device)
        synchronize(*args, **kwargs)


def _is_on_device(pending: _Pending) -> bool:
    return any(not result.is_cpu for result in pending.results)
