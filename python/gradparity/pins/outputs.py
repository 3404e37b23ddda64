"""The place at which the loss's gradient enters the model: its outputs."""

import dataclasses
import math
from array import array
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.tensors import local_of
from ..recording.graph import nodes_behind

_SAMPLES = 4096

Gradients = list[Tensor | None]


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Containers are changed in place where they can be, since they may hold more than their items."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple):
        items = [map_tensors(item, change) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, (MutableMapping, list)):
        for place, old in list(value.items() if isinstance(value, MutableMapping) else enumerate(value)):
            if (new := map_tensors(old, change)) is not old:
                value[place] = new
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            if (new := map_tensors(old := getattr(value, field.name, None), change)) is not old:
                object.__setattr__(value, field.name, new)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def differentiable(output: Any) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors_in(output) if tensor.requires_grad}.values())


class Sample(NamedTuple):
    """Enough of a model's outputs to tell whether two passes gave the same bits."""

    rows: bytes = b""
    scalars: bytes = b""

    @staticmethod
    def of(output: Any) -> "Sample":
        plain = [values for tensor in differentiable(output) if not (values := local_of(tensor)).is_nested]
        parts = [values.reshape(-1)[:: values.numel() // _SAMPLES | 1] for values in plain]
        rows, scalars = (
            b"".join(_as_bytes(part) for part in parts if (len(part) == 1) == is_scalar) for is_scalar in (False, True)
        )
        return Sample(rows, scalars)

    def distance(self, other: "Sample") -> float:
        """NaN if the two are of other shapes."""
        own, theirs = (array("d", each.rows + each.scalars) for each in (self, other))
        return math.dist(own, theirs) if len(own) == len(theirs) else math.nan


def _as_bytes(values: Tensor) -> bytes:
    real = torch.view_as_real(values.resolve_conj()).flatten() if values.is_complex() else values
    return array("d", real.nan_to_num().tolist()).tobytes()


class _Boundary(torch.autograd.Function):
    """Its outputs share their inputs' memory, but are no views, so the loop may still change them in place."""

    @staticmethod
    def forward(context: Any, on_gradients: Callable[[Gradients], Gradients], *outputs: Tensor) -> tuple[Tensor, ...]:
        context.on_gradients = on_gradients
        context.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *context.on_gradients(list(gradients))


def with_boundary(output: Any, on_gradients: Callable[[Gradients], Gradients]) -> Any:
    """The model's output, whose gradients from outside the model will pass through `on_gradients`."""
    inner = differentiable(output)
    outer = dict(zip(map(id, inner), _Boundary.apply(on_gradients, *inner), strict=True)) if inner else {}
    return map_tensors(output, lambda tensor: outer.get(id(tensor), tensor))


def reaches_weights_directly(loss: Tensor) -> bool:
    """Whether some gradient of the loss does not pass through a boundary."""
    nodes = nodes_behind([loss], lambda node: getattr(node, "_forward_cls", None) is _Boundary)
    return any(hasattr(node, "variable") for node in nodes)
