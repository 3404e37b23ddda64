"""Reads what this rank holds of a tensor, without communicating."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial

from .errors import RecordingError
from .files import STORED_DTYPES
from .layout import Layout, chunk
from .mesh import Mesh


class UnreadableError(RecordingError):
    """The format has no way to store this tensor."""


@dataclass(frozen=True)
class Part:
    """Local values, still on their device, and their place in the whole tensor."""

    values: Tensor
    layout: Layout


def local_of(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    return tensor.detach()


def part_of(tensor: Tensor, mesh: Mesh, outer: Layout | None = None) -> Part:
    """`outer` places the tensor where it was sharded by hand."""
    layout = spec_layout(tensor._spec, mesh) if isinstance(tensor, DTensor) else Layout.whole(tensor.shape)
    values = local_of(tensor)
    if tuple(values.shape) != layout.extent:
        raise UnreadableError(f"its placements give this rank {list(layout.extent)}, but it has {list(values.shape)}")
    return Part(values, layout.within(outer))


def spec_layout(spec: Any, mesh: Mesh) -> Layout:
    """The layout that a DTensor's spec describes."""
    layout = Layout.whole(spec.shape)
    partial: dict[str, str] = {}
    cuts = []
    for axis, placement in enumerate(spec.placements):
        if placement.is_replicate() or spec.mesh.size(axis) == 1:
            continue
        if not placement.is_partial():
            cuts.append((axis, placement))
            continue
        names = mesh.axes_of(spec.mesh.get_group(axis))
        if type(placement) is not Partial or placement.reduce_op not in ("sum", "avg") or not names:
            raise UnreadableError(f"it is still to be reduced by {placement!r}")
        partial |= dict.fromkeys(names, placement.reduce_op)

    coordinate = spec.mesh.get_coordinate()
    deferred = []
    for axis, placement in cuts:
        dim, sections = placement.dim, getattr(placement, "split_factor", 1)
        later = [spec.mesh.size(other) for other, cut in cuts if other > axis and cut.dim == dim]
        if sections > 1 and sections == torch.Size(later).numel():
            deferred.append((axis, dim))  # FSDP over TP: the later axis cuts first
            continue
        parts = (chunk(layout.spans[dim], sections, section) for section in range(sections))
        held = (span for part in parts for span in chunk(part, spec.mesh.size(axis), coordinate[axis]))
        layout = layout.with_dim(dim, tuple(held))
    for axis, dim in reversed(deferred):
        layout = layout.with_dim(dim, chunk(layout.spans[dim], spec.mesh.size(axis), coordinate[axis]))
    return replace(layout, partial=partial)


def as_real(part: Part) -> Part:
    """A complex tensor is stored with a last dimension for its two components."""
    if not part.values.is_complex():
        return part
    layout, values = part.layout, torch.view_as_real(part.values.resolve_conj())
    layout = replace(layout, shape=(*layout.shape, 2), spans=(*layout.spans, (range(2),)))
    if layout.flat is None:
        return Part(values, layout)
    return Part(values.flatten(), replace(layout, flat=2 * layout.flat))


def on_host(values: Tensor, copy: bool = False) -> Tensor:
    """Dense, contiguous and on the CPU. A copy off a device waits for the current stream."""
    if values.is_meta or values.is_nested or type(values) not in (Tensor, nn.Parameter):
        raise UnreadableError(
            "it has no plain values" if type(values) is Tensor else f"it is a {type(values).__name__}"
        )
    if values.dtype not in STORED_DTYPES:
        raise UnreadableError(f"it has the dtype {values.dtype}")
    if values.layout != torch.strided:
        values = values.to_dense()
    return values.to("cpu", copy=copy).resolve_neg().contiguous()


def byte_range(tensor: Tensor | None) -> range:
    """The addresses of a dense local tensor; empty for any other."""
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return range(0)
    start = tensor.data_ptr()
    return range(start, start + tensor.nbytes) if start else range(0)
