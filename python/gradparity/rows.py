"""Inputs and activations: tensors with a dimension of rows, along which microbatches are joined."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .layout import Layout
from .mesh import Mesh
from .tensors import Part, UnreadableError, spec_layout

# Autograd nodes whose result lies over the ranks as its operands of the same shape do.
_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Neg", "Clone", "Alias", "ToCopy", "NativeDropout", "Relu", "Gelu", "Silu", "Tanh"}
)


def named_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors of a call, named after the parameters of `forward`, so that their position does not matter."""
    try:
        signature = inspect.signature(module.forward).parameters.values()
        names = [p.name for p in signature if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):
        names = []
    positional = {names[index] if index < len(names) else str(index): value for index, value in enumerate(args)}
    return dict(named_tensors("", positional | kwargs))


def named_tensors(prefix: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield prefix, value
    elif isinstance(value, (Mapping, list, tuple)):
        for label, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_tensors(f"{prefix}.{label}" if prefix else str(label), item)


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
    """Refuses rows that are dealt out over a tensor axis, as the format has no place for them."""
    if mesh.size("tensor") > 1 and part.layout.extent[row_dim] * mesh.size("data") < part.layout.shape[row_dim]:
        raise UnreadableError("its rows are cut over a tensor axis")
    return part


def traced_layout(output: Tensor, mesh: Mesh) -> Layout | None:
    """Where a plain tensor lies over the tensor axes, if it comes element by element from a DTensor."""
    pending: list[Any] = [output.grad_fn]
    seen: set[Any] = set()
    while pending:
        node = pending.pop(0)
        if node is None or node in seen:
            continue
        seen.add(node)
        spec = getattr(node, "dtensor_spec", None)  # what `to_local` remembers for its backward pass
        if spec is not None:
            layout = spec_layout(spec, mesh)
            if layout.extent == tuple(output.shape) and (not layout.partial or node is output.grad_fn):
                return layout
        elif node.name().partition("Backward")[0] in _ELEMENTWISE:
            pending += [following for following, _ in node.next_functions]
    return None


def gradient_layout(gradient: Tensor, output: Layout, mesh: Mesh) -> Layout:
    """The gradient of a sum's term is the gradient of the sum, the same on every rank."""
    return spec_layout(gradient._spec, mesh) if isinstance(gradient, DTensor) else replace(output, partial={})
