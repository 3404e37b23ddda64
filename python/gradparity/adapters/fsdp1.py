"""FullyShardedDataParallel, which joins parameters into flat ones and cuts those."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, _runtime_utils

from ..capture.layout import Layout
from ..errors import InputError
from ..model.mesh import Group, wrapper_groups
from ..model.modules import Named, join, of_type
from ..model.parameters import Claim, Parameter, Placement, ask
from ..model.tensors import Part, UnreadableError, part_of
from ..patching import Patches
from ..recording.events import Events
from .interface import Adapter, Policy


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
    def identity(self) -> object:
        return id(self.unit), self._index

    @property
    def spec(self) -> Any:
        return self._flat._param_extensions[self._index]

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

    def leaf(self) -> Tensor | None:
        return self._flat if self.tensor.requires_grad else None

    def contribution(self, gradient: Tensor) -> Part:
        return super().contribution(self._among_gathered(gradient).view(self._shape))

    def state(self, slot: Tensor) -> Part:
        if slot.ndim == 0:
            return part_of(slot, self._mesh)
        if self._joined:
            if self._is_gathered(slot):  # a gradient that `no_sync` left unreduced
                return self._range(self._among_gathered(slot), 0)
            if slot.shape == self._flat._sharded_size:
                return self._cut(slot)
        elif slot.numel() in (self._size, self._shape.numel()):
            return self._range(slot, self._start if slot.numel() == self._size else 0)
        raise UnreadableError("its shape is not that of the flat shard")

    def _declared(self, placement: Placement | None) -> Layout | None:
        if self.spec is not None:
            return None
        return ask(placement, self.name, torch.empty(self._shape, device="meta"), self._mesh)

    def _is_gathered(self, flat: Tensor) -> bool:
        return bool(flat.numel() >= self._flat._unpadded_unsharded_size.numel() > self._flat._sharded_size.numel())

    def _among_gathered(self, flat: Tensor) -> Tensor:
        offsets = zip(self.unit._get_flat_param_offsets(), self._flat._is_padding_mask, strict=True)
        start = [at for (at, _), is_padding in offsets if not is_padding][self._index]
        return flat.detach()[start : start + self._shape.numel()]

    def _cut(self, shard: Tensor) -> Part:
        return self._range(shard.detach()[self._in_shard : self._in_shard + self._size], self._start)

    def _range(self, values: Tensor, start: int) -> Part:
        layout = replace(Layout.whole(self._shape).within(self._layouts.weight), flat=start)
        return Part(values.detach().flatten(), layout)


class Fsdp1Adapter(Adapter):
    axis_roles = MappingProxyType({"fsdp": "data", "hsdp": "data"})

    def wrapped_child(self, module: nn.Module) -> str | None:
        return "_fsdp_wrapped_module" if isinstance(module, FullyShardedDataParallel) else None

    def claims(self, modules: list[Named]) -> Iterator[Claim]:
        names = {id(named.module): named.name for named in modules}
        handles = [wrapper._handle for wrapper in of_type(modules, FullyShardedDataParallel) if wrapper._handle]
        for handle in handles:
            for module, label, index in _flat_members(handle.flat_param):
                if (owner := names.get(id(module))) is not None:
                    yield Claim(module, label, FlatParameter(join(owner, label), owner, handle, index))
        flat = {id(handle.flat_param) for handle in handles}
        for module in (named.module for named in modules):
            yield from (Claim(module, label, None) for label, held in module._parameters.items() if id(held) in flat)

    def check_parameter(self, name: str, tensor: Tensor) -> None:
        if getattr(tensor, "_fsdp_flattened", False):
            raise InputError(f"{name} belongs to an FSDP wrapper around the model; pass that wrapper to record")

    def groups(self, modules: list[Named], specs: Sequence[Any]) -> Iterable[Group]:
        wrappers = of_type(modules, FullyShardedDataParallel)
        yield from wrapper_groups("fsdp", (wrapper.process_group for wrapper in wrappers))
        yield from wrapper_groups("replicate", (getattr(wrapper, "_inter_node_pg", None) for wrapper in wrappers))

    def policies(self, modules: list[Named], parameters: list[Parameter]) -> Mapping[str, Policy]:
        flat = (parameter for parameter in parameters if isinstance(parameter, FlatParameter))
        return {p.name: Policy(p.unit._fwd_bwd_param_dtype, p.unit._reduce_dtype) for p in flat}

    def casts_buffers(self, modules: list[Named]) -> bool:
        wrappers = of_type(modules, FullyShardedDataParallel)
        return any(wrapper.mixed_precision.buffer_dtype is not None for wrapper in wrappers)

    def attach(self, events: Events, patches: Patches) -> None:
        def clip(original: Callable[..., Tensor], model: nn.Module, max_norm: Any, norm_type: Any = 2.0) -> Tensor:
            tensors: list[Tensor] = list(model.parameters())
            return events.clip(tensors, lambda: original(model, max_norm, norm_type), max_norm, norm_type)

        def reduce(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with events.reducing([args[1]]):
                return original(*args, **kwargs)

        patches.wrap(FullyShardedDataParallel, "clip_grad_norm_", clip)
        for name in ("_reduce_grad", "_reduce_grad_no_shard"):
            patches.wrap(_runtime_utils, name, reduce)


def _flat_members(flat: Any) -> Iterator[tuple[nn.Module, str, int]]:
    index_of = {(id(info.module), info.param_name): index for index, info in enumerate(flat._param_infos)}
    for index, info in enumerate(flat._param_infos):
        yield info.module, info.param_name, index
    for info in flat._shared_param_infos:
        yield info.module, info.param_name, index_of[id(info.prim_module), info.prim_param_name]
