"""Watches single operators in PyTorch's dispatcher.

A TorchDispatchMode would route every operator through Python, and make some of them choose other kernels. A kernel
under the BackendSelect key, which these operators otherwise skip, touches nothing else. It sees local tensors, in
every thread, called from Python, C++ or compiled code alike.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

# Is given the arguments by name, before the operator runs.
Observer = Callable[[dict[str, Any]], None]

# Keeps the compiler from tracing a function of the recorder's.
eager: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable

_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


class _Kernels:
    """Operators that this version of PyTorch lacks are skipped."""

    def __init__(
        self, namespace: str, names: Iterable[str], kernel_for: Callable[[Any, str], Callable[..., Any]]
    ) -> None:
        self._library: Any = torch.library.Library(namespace, "IMPL")
        for name in names:
            if (operator := find_operator(namespace, name)) is not None:
                self._library.impl(operator, kernel_for(operator, name), "BackendSelect", with_keyset=True)

    def close(self) -> None:
        self._library._destroy()


class Watch(_Kernels):
    """Calls each observer until `close`."""

    def __init__(self, namespace: str, observers: Mapping[str, Observer]) -> None:
        super().__init__(namespace, observers, lambda operator, name: _kernel(operator, observers[name]))


class Intercept(_Kernels):
    """Puts `around(operator, run, args, kwargs)` in the place of each of these operators of ATen, until `close`."""

    def __init__(self, names: Iterable[str], around: Callable[..., Any]) -> None:
        super().__init__("aten", names, lambda operator, name: eager(partial(_intercept, operator, name, around)))


def together(*all_observers: Mapping[str, Observer]) -> dict[str, Observer]:
    """An operator takes one kernel, which calls these in turn."""

    def call(name: str, arguments: dict[str, Any]) -> None:
        for observers in all_observers:
            if name in observers:
                observers[name](arguments)

    return {name: partial(call, name) for observers in all_observers for name in observers}


def find_operator(namespace: str, name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)


def _intercept(operator: Any, name: str, around: Callable[..., Any], keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return around(name, partial(operator.redispatch, keys & _BELOW, *args, **kwargs), args, kwargs)


def _kernel(operator: OpOverload[..., Any], observer: Observer) -> Callable[..., Any]:
    schema = operator._schema.arguments
    names = [argument.name for argument in schema]
    tensors = [index for index, argument in enumerate(schema) if isinstance(argument.type, torch.TensorType)]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        observer(dict(zip(names, args, strict=False), **kwargs))
        keys = keys & _BELOW
        numbers = [index for index in tensors if not isinstance(args[index], torch.Tensor)]
        if numbers:
            # As in `x.mul_(2)`: the number was a tensor on its way here, and `redispatch` cannot make it one again.
            # `_op_dk` can, but it crashes unless the back end has a kernel of its own.
            key = keys.highestPriorityTypeId()
            if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
                return operator._op_dk(key, *args, **kwargs)
            args = tuple(_as_tensor(value) if index in numbers else value for index, value in enumerate(args))
        return operator.redispatch(keys, *args, **kwargs)

    return eager(kernel)


def _as_tensor(number: Any) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")
