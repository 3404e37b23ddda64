"""Reads what this rank holds of a tensor, without communicating."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from ..capture.layout import Layout
from ..capture.precision import STORED_DTYPES
from ..errors import RecordingError
from ..registry import AdapterPart, active, first
from .mesh import Mesh

_PLAIN = (Tensor, nn.Parameter)


class UnreadableError(RecordingError):
    """The format has no way to store this tensor."""


@dataclass(frozen=True)
class Part:
    """Local values, still on their device, and their place in the whole tensor."""

    values: Tensor
    layout: Layout


def is_distributed(tensor: Tensor) -> bool:
    """Whether it stands for a whole tensor, of which it holds this rank's part."""
    return _inner(tensor) is not tensor


def is_pending(value: object) -> bool:
    """Whether the local value is only this rank's share of a sum or a norm."""
    return isinstance(value, Tensor) and any(adapter.is_pending(value) for adapter in active(TensorTypes))


def local_of(tensor: Tensor) -> Tensor:
    tensor = _inner(tensor)
    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    if type(tensor) not in _PLAIN:
        inner = first(adapter.wrapped_values(tensor) for adapter in active(TensorTypes))
        tensor = tensor if inner is None else inner
    return tensor.detach()


def layout_of(tensor: Tensor, mesh: Mesh) -> Layout:
    """As far as the tensor itself tells: a plain one is whole."""
    return first(adapter.tensor_layout(tensor, mesh) for adapter in active(TensorTypes)) or Layout.whole(tensor.shape)


def traced_layout(output: Tensor, mesh: Mesh) -> Layout | None:
    """Where a plain tensor lies over the tensor axes, if its history tells."""
    return first(adapter.traced_layout(output, mesh) for adapter in active(TensorTypes))


def part_of(tensor: Tensor, mesh: Mesh, outer: Layout | None = None) -> Part:
    """`outer` places the tensor where it does not know that it is sharded."""
    layout, values = layout_of(tensor, mesh), local_of(tensor)
    if tuple(values.shape) != layout.extent:
        raise UnreadableError(f"its placements give this rank {list(layout.extent)}, but it has {list(values.shape)}")
    return Part(values, layout.within(outer))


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
    return readable(values).to("cpu", copy=copy).contiguous()


def readable(values: Tensor) -> Tensor:
    """Dense, and still on their device."""
    if values.is_meta or values.is_nested or type(values) not in _PLAIN:
        raise UnreadableError(
            "it has no plain values" if type(values) is Tensor else f"it is a {type(values).__name__}"
        )
    if values.dtype not in STORED_DTYPES:
        raise UnreadableError(f"it has the dtype {values.dtype}")
    if values.layout != torch.strided:
        values = values.to_dense()
    return values.resolve_neg()


def byte_range(tensor: Tensor | None) -> range:
    """The addresses of a dense local tensor; empty for any other."""
    tensor = None if tensor is None else _inner(tensor)
    if tensor is None or type(tensor) not in _PLAIN or tensor.layout != torch.strided:
        return range(0)
    start = tensor.data_ptr() if torch._C._has_storage(tensor) else 0  # those of torch.func have none
    return range(start, start + tensor.nbytes) if start else range(0)


def _inner(tensor: Tensor) -> Tensor:
    inner = None if type(tensor) in _PLAIN else first(adapter.local_tensor(tensor) for adapter in active(TensorTypes))
    return tensor if inner is None else inner


class TensorTypes(AdapterPart):
    """Tensors that know, or whose modules know, where they lie on the mesh."""

    def local_tensor(self, tensor: Tensor) -> Tensor | None:
        return None

    def wrapped_values(self, tensor: Tensor) -> Tensor | None:
        """The plain tensor behind a subclass that has the same shape and values."""
        return None

    def tensor_layout(self, tensor: Tensor, mesh: Mesh) -> Layout | None:
        return None

    def traced_layout(self, output: Tensor, mesh: Mesh) -> Layout | None:
        """Of a plain tensor that was computed from such a one."""
        return None

    def is_pending(self, tensor: Tensor) -> bool:
        """Whether its local value is still to be reduced."""
        return False

    def output_layout(self, module: nn.Module, output: Tensor, mesh: Mesh) -> tuple[Layout, int] | None:
        """Where a module's plain output lies over the tensor axes, and the dimension of its rows."""
        return None
