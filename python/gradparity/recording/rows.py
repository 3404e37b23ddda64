"""Inputs and activations: tensors with a dimension of rows, along which microbatches are joined."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.layout import Layout
from ..model.mesh import Mesh
from ..model.tensors import Part, UnreadableError, is_distributed, layout_of, local_of
from ..registry import active
from .replay_support import ReplaySupport


def named_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors of a call, named after the parameters of `forward`, so that their position does not matter."""
    try:
        signature = inspect.signature(module.forward).parameters.values()
        names = [p.name for p in signature if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):
        names = []
    positional = {names[index] if index < len(names) else str(index): value for index, value in enumerate(args)}
    inputs = {}
    for name, value in leaves("", positional | kwargs):
        if isinstance(value, Tensor):
            inputs[name] = value
        elif isinstance(value, Real) and is_count(name):
            dtype = torch.int64 if isinstance(value, Integral) else torch.float64
            inputs[name] = torch.tensor(value, dtype=dtype, device="cpu")
    return inputs


def count_rows(inputs: Mapping[str, Tensor], dim: int) -> int | None:
    counts = [local_of(tensor).shape[dim] for tensor in inputs.values() if tensor.ndim > dim and not tensor.is_nested]
    # What is broadcast over the rows has one, and may come first.
    return next((count for count in counts if count != 1), counts[0] if counts else None)


def is_count(name: str) -> bool:
    """Whether an argument is the number by which a framework divides the loss. It has no rows, whatever its shape."""
    return any(adapter.is_count(name) for adapter in active(ReplaySupport))


def named_tensors(prefix: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    return ((name, leaf) for name, leaf in leaves(prefix, value) if isinstance(leaf, Tensor))


def leaves(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (Mapping, list, tuple)):
        for label, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(f"{prefix}.{label}" if prefix else str(label), item)
    else:
        yield prefix, value


def join_rows(parts: list[Part], row_dim: int) -> Part | None:
    """None where the microbatches differ in more than their rows."""

    def without_rows(part: Part) -> tuple[Layout, torch.dtype]:
        return part.layout.with_dim(row_dim, (), 0), part.values.dtype

    if any(without_rows(part) != without_rows(parts[0]) for part in parts):
        return None
    values = torch.cat([part.values for part in parts], row_dim)
    rows = values.shape[row_dim]
    return Part(values, parts[0].layout.with_dim(row_dim, (range(rows),), rows))


def shared_rows(part: Part, row_dim: int, mesh: Mesh) -> Part:
    """Refuses rows that are sharded over a tensor axis, as the format has no place for them."""
    if mesh.size("tensor") > 1 and part.layout.extent[row_dim] * mesh.size("data") < part.layout.shape[row_dim]:
        raise UnreadableError("its batch dimension is sharded over a tensor axis")
    return part


def gradient_layout(gradient: Tensor, output: Layout, mesh: Mesh) -> Layout:
    """The gradient of a sum's term is the gradient of the sum, the same on every rank."""
    return layout_of(gradient, mesh) if is_distributed(gradient) else replace(output, partial={})
