"""DTensor, and the tensor and sequence parallelism that are built on it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from ..capture.layout import Layout, chunk
from ..model.mesh import TOKENS, Evidence, Group, Mesh, ranks_along, role_by_name
from ..model.modules import Named
from ..model.parameters import Layouts, Parameter
from ..model.tensors import UnreadableError
from .interface import Adapter

# Autograd nodes whose result lies over the ranks as its operands of the same shape do.
_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Neg", "Clone", "Alias", "ToCopy", "NativeDropout", "Relu", "Gelu", "Silu", "Tanh"}
)


class DTensorAdapter(Adapter):
    def spec(self, tensor: Tensor) -> Any:
        # Under DDP a tensor-parallel weight is plain, and keeps its spec in an attribute.
        return tensor._spec if isinstance(tensor, DTensor) else getattr(tensor, "_st_info", None)

    def groups(self, modules: list[Named], specs: Sequence[Any]) -> Iterator[Group]:
        cuts = {
            (id(spec.mesh), dim): spec.mesh
            for spec in specs
            if isinstance(spec, DTensorSpec)
            for dim, placement in enumerate(spec.placements)
            if not placement.is_replicate()
        }
        for (_, dim), mesh in cuts.items():
            if not mesh.mesh_dim_names or role_by_name(mesh.mesh_dim_names[dim]) not in (*TOKENS, "expert"):
                yield Group(ranks_along(mesh, dim), "tp", "tensor", Evidence.CUT)

    def device_meshes(self, specs: Sequence[Any]) -> Iterable[DeviceMesh]:
        return {id(spec.mesh): spec.mesh for spec in specs if isinstance(spec, DTensorSpec)}.values()

    def layouts(self, parameter: Parameter, mesh: Mesh, declared: Layout | None) -> Layouts | None:
        if isinstance(parameter.tensor, DTensor) or not isinstance(spec := parameter.spec, DTensorSpec):
            return None
        return Layouts.alike(spec_layout(spec, mesh))

    def local_tensor(self, tensor: Tensor) -> Tensor | None:
        return tensor._local_tensor if isinstance(tensor, DTensor) else None

    def tensor_layout(self, tensor: Tensor, mesh: Mesh) -> Layout | None:
        return spec_layout(tensor._spec, mesh) if isinstance(tensor, DTensor) else None

    def traced_layout(self, output: Tensor, mesh: Mesh) -> Layout | None:
        """Follows the autograd graph back, element by element, to a DTensor."""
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

    def is_pending(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor) and any(
            placement.is_partial() and tensor.device_mesh.size(axis) > 1
            for axis, placement in enumerate(tensor.placements)
        )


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
