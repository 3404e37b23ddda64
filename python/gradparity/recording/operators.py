"""Watches single operators in PyTorch's dispatcher.

A TorchDispatchMode would route every operator through Python, and make some of them choose other kernels. A kernel
under a dispatch key that these operators otherwise skip touches nothing else, and is called from Python, C++ or
compiled code alike.

No kernel is ever removed. The dispatcher's table is read without a lock, so removing one crashes any other thread that
is on its way into it, such as the one in which a DataLoader pins memory. A kernel that nobody needs passes its call on.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch._functorch import eager_transforms

from ..patching import Patches

# Is given the arguments by name, before the operator runs.
Observer = Callable[[dict[str, Any]], None]
# Is given what runs the operator, and its arguments by position and by name.
_Around = Callable[[Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]

# Keeps the compiler from tracing a function of the recorder's.
eager: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable

# Every thread has this key, and its kernels see local tensors.
_EVERYWHERE = "BackendSelect"
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
# No thread has this one until it asks, so its kernels cost the others nothing. They see a DTensor as it is.
_ON_REQUEST = "TESTING_ONLY_GenericMode"
_REQUESTED: Any = torch._C._parse_dispatch_key(_ON_REQUEST)
_BELOW_REQUESTED = torch._C._dispatch_keyset_full_after(_REQUESTED)
_requests = threading.local()


class _Kernels:
    """Operators that this version of PyTorch lacks are skipped."""

    def __init__(self, namespace: str, arounds: Mapping[str, _Around], key: str) -> None:
        found = ((find_operator(namespace, name), around) for name, around in arounds.items())
        self._added = [(_arounds_of(operator, key), around) for operator, around in found if operator is not None]
        for others, around in self._added:
            others.append(around)
        self._has_request = key == _ON_REQUEST
        if self._has_request:
            _request(1)

    def close(self) -> None:
        while self._added:
            others, around = self._added.pop()
            others.remove(around)
        if self._has_request:
            self._has_request = False
            _request(-1)


class Watch(_Kernels):
    """Calls each observer until `close`.

    `in_this_thread` is for operators that a job calls all the time, which then are not slowed down for good. But
    torch.compile compiles anew whatever runs meanwhile. And for as long as an operator is watched in that way, it hides
    those that it calls, as `_to_copy` does `copy_`.
    """

    def __init__(self, namespace: str, observers: Mapping[str, Observer], in_this_thread: bool = False) -> None:
        arounds: dict[str, _Around] = {name: partial(_observe, namespace, name, f) for name, f in observers.items()}
        super().__init__(namespace, arounds, _ON_REQUEST if in_this_thread else _EVERYWHERE)


class Intercept(_Kernels):
    """Puts `around(operator, run, args, kwargs)` in the place of each of these operators of ATen, until `close`."""

    def __init__(self, names: Iterable[str], around: Callable[..., Any]) -> None:
        super().__init__("aten", {name: partial(around, name) for name in names}, _EVERYWHERE)


def together(*all_observers: Mapping[str, Observer]) -> dict[str, Observer]:
    """Observers that call these in turn."""

    def call(name: str, arguments: dict[str, Any]) -> None:
        for observers in all_observers:
            if name in observers:
                observers[name](arguments)

    return {name: partial(call, name) for observers in all_observers for name in observers}


def find_operator(namespace: str, name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)


@functools.cache
def _argument_names(namespace: str, name: str) -> list[str]:
    return [argument.name for argument in find_operator(namespace, name)._schema.arguments]


def _observe(namespace: str, name: str, observer: Observer, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
    observer(dict(zip(_argument_names(namespace, name), args, strict=False), **kwargs))
    return run()


def _request(change: int) -> None:
    _requests.count = getattr(_requests, "count", 0) + change
    torch._C._dispatch_tls_set_dispatch_key_included(_REQUESTED, _requests.count > 0)


@functools.cache
def _library(namespace: str) -> Any:
    return torch.library.Library(namespace, "IMPL")


@functools.cache
def _let_the_others_through() -> None:
    _library("_").fallback(torch.library.fallthrough_kernel, _ON_REQUEST)
    # Higher-order operators, such as flex attention, are dispatched in Python, by a table of their own.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_REQUESTED)
    for operator in list(torch._ops._higher_order_ops.values()):
        operator.fallthrough(_REQUESTED)
    for name in ("_autograd_grad", "_jvp_with_argnums"):
        Patches().wrap(eager_transforms, name, _unwatched, traceable=True)


def _unwatched(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The derivatives of torch.func hold numbers in wrappers, which PyTorch cannot hand to a kernel in Python."""
    if torch.compiler.is_dynamo_compiling():
        return run(*args, **kwargs)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_REQUESTED)):
        return run(*args, **kwargs)


@functools.cache
def _arounds_of(operator: Any, key: str) -> list[_Around]:
    """Registers the operator's kernel, which calls whatever is in the list at the time."""
    arounds: list[_Around] = []
    schema = operator._schema.arguments
    tensors = [index for index, argument in enumerate(schema) if isinstance(argument.type, torch.TensorType)]

    def through_all(run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for around in tuple(arounds):
            run = partial(around, run, args, kwargs)
        return run()

    def everywhere(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return through_all(partial(_redispatch, operator, tensors, keys & _BELOW, args, kwargs), args, kwargs)

    def on_request(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Nobody watches this operator now, so those that it calls stay in sight. A number that stood for a tensor
        # cannot be redispatched without a change to its type promotion.
        if not arounds and not _numbers_among(tensors, args):
            with torch._C.DisableTorchFunction():
                return operator.redispatch(keys & _BELOW_REQUESTED, *args, **kwargs)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_REQUESTED)), torch._C.DisableTorchFunction():
            return through_all(partial(operator, *args, **kwargs), args, kwargs)

    if key == _ON_REQUEST:
        _let_the_others_through()
    kernel = eager(on_request if key == _ON_REQUEST else everywhere)
    _library(operator.namespace).impl(operator, kernel, key, with_keyset=True)
    return arounds


def _numbers_among(tensors: list[int], args: tuple[Any, ...]) -> list[int]:
    """`tensors` are the places of the arguments that are declared as such."""
    return [index for index in tensors if index < len(args) and not isinstance(args[index], torch.Tensor)]


def _redispatch(operator: Any, tensors: list[int], keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if numbers := _numbers_among(tensors, args):
        # As in `x.copy_(2)`: the number was a tensor on its way here, and `redispatch` cannot make it one again.
        # `_op_dk` can, but it crashes unless the back end has a kernel of its own.
        key = keys.highestPriorityTypeId()
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
            return operator._op_dk(key, *args, **kwargs)
        args = tuple(_as_tensor(value) if index in numbers else value for index, value in enumerate(args))
    return operator.redispatch(keys, *args, **kwargs)


def _as_tensor(number: Any) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")
