"""A model's parameters under their unsharded names, whichever wrapper holds them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from .errors import InputError
from .layout import Block, Layout, Split, declared_layout
from .mesh import Mesh
from .modules import Named, fsdp2_groups, join
from .tensors import Part, UnreadableError, part_of, spec_layout

Placement = Callable[[str, Tensor], Split | Block | None]


class Parameter:
    """A plain or DTensor parameter."""

    def __init__(self, name: str, owner: str, tensor: Tensor, unit: Any = None) -> None:
        self.name, self.owner = name, owner  # `owner` is the name of its module
        self.tensor = tensor  # what an optimizer or a clip is given
        self.unit = unit  # FSDP's object for it: FSDP2's parameter, or FSDP1's handle
        self._mesh = Mesh()
        self._outer: Layout | None = None

    @property
    def spec(self) -> Any:
        # Under DDP a tensor-parallel weight is plain, and keeps its spec in an attribute.
        return self.tensor._spec if isinstance(self.tensor, DTensor) else getattr(self.tensor, "_st_info", None)

    def place(self, mesh: Mesh, placement: Placement | None) -> None:
        self._mesh = mesh
        self._outer = ask(placement, self.name, self.tensor, mesh)
        if self.spec is not None and not isinstance(self.tensor, DTensor):
            self._outer = spec_layout(self.spec, mesh)

    def value(self) -> Part:
        return part_of(self.tensor, self._mesh, self._outer)

    def raw_gradient(self) -> Tensor | None:
        # Megatron accumulates into `main_grad`, and leaves `grad` empty.
        main: Tensor | None = getattr(self.tensor, "main_grad", None)
        return self.tensor.grad if main is None else main

    def gradient(self) -> Part | None:
        gradient = self.raw_gradient()
        return None if gradient is None else part_of(gradient, self._mesh, self._outer)

    def state(self, slot: Tensor) -> Part:
        """Places one tensor of the optimizer's state for this parameter."""
        if slot.shape == self.tensor.shape and isinstance(slot, DTensor) == isinstance(self.tensor, DTensor):
            return part_of(slot, self._mesh, self._outer)
        value = self.value()
        if slot.ndim == 0 or value.layout.is_whole or (isinstance(slot, DTensor) and self._outer is None):
            return part_of(slot, self._mesh)
        if slot.shape == value.values.shape:
            return Part(slot.detach(), value.layout)
        raise UnreadableError("its shape does not tell which part of the whole it is")


class FlatParameter(Parameter):
    """One of the parameters that FSDP1 joined into a flat one."""

    def __init__(self, name: str, owner: str, handle: Any, index: int) -> None:
        self._flat: Any = handle.flat_param
        self._index, self._joined = index, not handle._use_orig_params
        super().__init__(name, owner, self._flat if self._joined else self._flat._params[index], handle)
        self._shape = self._flat._shapes[index]
        info = self._flat._shard_param_infos[index]
        self._start, self._size = info.intra_param_start_idx or 0, info.numel_in_shard or 0
        self._in_shard = info.offset_in_shard or 0
        if not torch.empty_strided(self._shape, self._flat._strides[index], device="meta").is_contiguous():
            raise InputError(f"FSDP1 flattened {name} in another order than row-major; record without channels_last")

    @property
    def spec(self) -> Any:
        return self._flat._param_extensions[self._index]

    def place(self, mesh: Mesh, placement: Placement | None) -> None:
        self._mesh = mesh
        if self.spec is not None:
            self._outer = spec_layout(self.spec, mesh)
        else:
            self._outer = ask(placement, self.name, torch.empty(self._shape, device="meta"), mesh)

    def value(self) -> Part:
        # `_local_shard` appears with the first forward pass, and stays put while the parameter is gathered.
        return self._cut(getattr(self._flat, "_local_shard", self._flat))

    def raw_gradient(self) -> Tensor | None:
        gradient = self.tensor.grad
        if gradient is None or not self._joined or self._is_gathered(gradient):
            return gradient
        return gradient[self._in_shard : self._in_shard + self._size]

    def gradient(self) -> Part | None:
        return None if self.tensor.grad is None else self.state(self.tensor.grad)

    def state(self, slot: Tensor) -> Part:
        if slot.ndim == 0:
            return part_of(slot, self._mesh)
        if self._joined:
            if self._is_gathered(slot):  # a gradient that `no_sync` left unreduced
                start = self.unit._get_flat_param_offsets()
                start = [at for (at, _), pad in zip(start, self._flat._is_padding_mask, strict=True) if not pad]
                return self._range(slot[start[self._index] :][: self._shape.numel()], 0)
            if slot.shape == self._flat._sharded_size:
                return self._cut(slot)
        elif slot.numel() in (self._size, self._shape.numel()):
            return self._range(slot, self._start if slot.numel() == self._size else 0)
        raise UnreadableError("its shape is not that of the flat shard")

    def _is_gathered(self, flat: Tensor) -> bool:
        return bool(flat.numel() >= self._flat._unpadded_unsharded_size.numel() > self._flat._sharded_size.numel())

    def _cut(self, shard: Tensor) -> Part:
        return self._range(shard.detach()[self._in_shard : self._in_shard + self._size], self._start)

    def _range(self, values: Tensor, start: int) -> Part:
        layout = replace(Layout.whole(self._shape).within(self._outer), flat=start)
        return Part(values.detach().flatten(), layout)


def ask(placement: Placement | None, name: str, tensor: Tensor, mesh: Mesh) -> Layout | None:
    """The layout that the user's function declares for a tensor, if any."""
    return declared_layout(name, placement(name, tensor), tensor.shape, mesh.places()) if placement else None


def find_parameters(modules: list[Named]) -> list[Parameter]:
    """In the unsharded model's order. A tied weight appears once, under its first name."""
    flat: dict[int, dict[str, tuple[Any, int]]] = {}
    sharded: dict[tuple[int, str], Any] = {}
    for named in modules:
        if isinstance(named.module, FullyShardedDataParallel) and named.module._handle:
            for module, label, index in _flat_members(named.module._handle.flat_param):
                flat.setdefault(id(module), {})[label] = (named.module._handle, index)
        for unit in (unit for group in fsdp2_groups(named.module) for unit in group.fsdp_params):
            info = unit._module_info
            holders = zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True)
            sharded |= {(id(module), label): unit for module, label in holders}

    flat_tensors = {id(handle.flat_param) for members in flat.values() for handle, _ in members.values()}
    found: dict[object, Parameter] = {}
    for named in modules:
        members = flat.get(id(named.module), {})
        for label, (handle, index) in members.items():
            found.setdefault((id(handle), index), FlatParameter(join(named.name, label), named.name, handle, index))
        for label, tensor in named.module._parameters.items():
            if tensor is None or label in members or id(tensor) in flat_tensors:
                continue
            name, unit = join(named.name, label), sharded.get((id(named.module), label))
            if unit is not None and unit.sharded_state.name != "SHARDED":
                tensor = unit.sharded_param
            if getattr(tensor, "_fsdp_flattened", False):
                raise InputError(f"{name} belongs to an FSDP wrapper around the model; pass that wrapper to record")
            if hasattr(tensor, "ds_id"):
                raise InputError(f"{name} is partitioned by DeepSpeed ZeRO-3, which is not supported")
            found.setdefault(id(tensor), Parameter(name, named.name, tensor, unit))
    return list(found.values())


def are_hidden(before: list[Parameter], now: list[Parameter]) -> bool:
    """Whether stand-ins have taken the parameters' places, as under `functional_call`, or DDP over DTensors."""
    fewer = {parameter.name for parameter in now} < {parameter.name for parameter in before}
    return fewer or not all(isinstance(parameter.tensor, nn.Parameter) for parameter in now)


def find_buffers(modules: list[Named]) -> dict[str, Tensor]:
    found: dict[int, tuple[str, Tensor]] = {}
    for named in modules:
        for label, tensor in named.module._buffers.items():
            if tensor is not None:
                found.setdefault(id(tensor), (join(named.name, label), tensor))
    return dict(found.values())


def _flat_members(flat: Any) -> Iterator[tuple[nn.Module, str, int]]:
    index_of = {(id(info.module), info.param_name): index for index, info in enumerate(flat._param_infos)}
    for index, info in enumerate(flat._param_infos):
        yield info.module, info.param_name, index
    for info in flat._shared_param_infos:
        yield info.module, info.param_name, index_of[id(info.prim_module), info.prim_param_name]
