"""Calls of the model that the reference can make again, and the loss that follows them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..pins.generators import Generators
from ..pins.microbatches import ModelCall
from ..recording.calls import Invocation


class NotRepeatableError(Exception):
    """Says why a microbatch cannot be computed by itself."""


@dataclass(frozen=True)
class Surroundings:
    """What a `with` block around a call may have set."""

    autocast: dict[str, torch.dtype | None]  # by the type of device
    attention: list[Any]  # the kernels that are allowed

    @staticmethod
    def take(device: torch.device) -> "Surroundings":
        kinds = [kind for kind in {"cpu", device.type} if torch.amp.is_autocast_available(kind)]
        dtypes = {kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in kinds}
        return Surroundings(dtypes, attention._cur_sdpa_kernel_backends())

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            if self.attention != attention._cur_sdpa_kernel_backends():
                stack.enter_context(attention.sdpa_kernel(self.attention))
            yield


@dataclass(frozen=True)
class Forward:
    invocation: Invocation
    generators: Generators
    surroundings: Surroundings
    device: torch.device

    @staticmethod
    def take(invocation: Invocation, device: torch.device) -> "Forward":
        """Just before the call."""
        return Forward(replace(invocation), Generators.take(), Surroundings.take(device), device)

    def with_data_of(self, theirs: ModelCall) -> "Forward":
        own = self.invocation
        args, kwargs = theirs.arguments.unpack(own.args, own.kwargs, self.device)
        return replace(self, invocation=Invocation(own.function, args, kwargs), generators=theirs.generators)

    def again(self) -> Any:
        if self.invocation.function is None:
            raise NotRepeatableError("the framework's call of the model cannot be made again")
        self.generators.restore()
        with torch.enable_grad(), self.surroundings.entered():
            return self.invocation.function(*self.invocation.args, **self.invocation.kwargs)


@dataclass(frozen=True)
class _Slot:
    number: int
    requires_grad: bool


class Tape:
    """The loss's calls on the model's outputs, so that they can be made on others of the same shapes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._numbers = WeakIdKeyDictionary()
        self._count = 0
        self._outputs: list[list[int]] = []  # by the model's call
        self._calls: list[tuple[Callable[..., Any], Any, list[int], bool, Surroundings]] = []
        self._root: _Slot | Tensor | None = None

    def add_outputs(self, outputs: list[Tensor]) -> None:
        self._outputs.append([self._number(tensor) for tensor in outputs])

    def add_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        given = tree_map_only(Tensor, self._slot, (args, kwargs))
        made = [self._number(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        self._calls.append((function, given, made, torch.is_grad_enabled(), Surroundings.take(self._device)))

    def end(self, root: Tensor) -> None:
        self._root = self._slot(root)

    def loss_of(self, outputs: list[list[Tensor]]) -> Tensor:
        pairs = zip(self._outputs, outputs, strict=True)
        values = {number: tensor for numbers, each in pairs for number, tensor in zip(numbers, each, strict=True)}

        def value(given: Any) -> Tensor:
            tensor = values[given.number] if isinstance(given, _Slot) else given
            if tensor.requires_grad < given.requires_grad or (tensor is given and tensor.grad_fn is not None):
                raise NotRepeatableError("the loss passes through a function of its own, or through compiled code")
            return tensor

        for function, given, made, differentiates, surroundings in self._calls:
            args, kwargs = tree_map_only((_Slot, Tensor), value, given)
            with torch.set_grad_enabled(differentiates), surroundings.entered():
                result = function(*args, **kwargs)
            values.update(zip(made, (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)), strict=True))
        return value(self._root)

    def _number(self, tensor: Tensor) -> int:
        self._numbers[tensor] = self._count = self._count + 1
        return self._count

    def _slot(self, tensor: Tensor) -> "_Slot | Tensor":
        return _Slot(self._numbers[tensor], tensor.requires_grad) if tensor in self._numbers else tensor
