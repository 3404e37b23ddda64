"""DeepSpeed's engine: ZeRO 0 to 3, its master weights, its loss scale and its clip."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..capture.layout import Layout
from ..capture.precision import PRECISIONS
from ..errors import InputError
from ..model.masters import Master, MasteredParameter
from ..model.mesh import Group, wrapper_groups
from ..model.modules import Named, join
from ..model.parameters import Claim, Parameter
from ..model.tensors import Part
from ..patching import Patches
from ..recording.events import Events
from .interface import Adapter, Computation, EngineUpdate, Policy

_engine_module: Any = sys.modules["deepspeed.runtime.engine"]
_Gradient = Callable[[], Tensor | None]


class PartitionedParameter(MasteredParameter):
    """Under ZeRO-3 the model's tensor is empty between uses. A frozen one is its own master."""

    tensor: Any

    def value(self) -> Part:
        return self._in_master(self._master.held)

    def copies(self) -> list[Part]:
        gathered = [Part(self.tensor.detach(), self._whole())] if self.tensor.shape == self.tensor.ds_shape else []
        return [self.value(), self._range(self.tensor.ds_tensor.detach()[: self._master.size]), *gathered]

    def _whole(self) -> Layout:
        return Layout.whole(self.tensor.ds_shape)


class DeepSpeedAdapter(Adapter):
    packages = ("deepspeed.runtime",)

    def wrapped_child(self, module: nn.Module) -> str | None:
        return "module" if isinstance(module, _engine_module.DeepSpeedEngine) else None

    def claims(self, modules: list[Named]) -> Iterator[Claim]:
        for engine in _engines(module.module for module in modules):
            _check_supported(engine)
            find = _MASTERS.get(type(engine.optimizer).__name__)
            masters = find(engine.optimizer) if find else {}
            for named in modules:
                for label, tensor in named.module._parameters.items():
                    if tensor is not None and (
                        parameter := _parameter(join(named.name, label), named.name, tensor, masters)
                    ):
                        yield Claim(named.module, label, parameter)

    def check_parameter(self, name: str, tensor: Tensor) -> None:
        if hasattr(tensor, "ds_id"):
            raise InputError(
                f"{name} is partitioned by DeepSpeed ZeRO-3; record the engine that deepspeed.initialize returns"
            )

    def groups(self, modules: list[Named], specs: Sequence[Any]) -> Iterable[Group]:
        return wrapper_groups("dp", (engine.data_parallel_group for engine in _engines(m.module for m in modules)))

    def members(self, optimizer: Any) -> list[Optimizer] | None:
        return [] if type(optimizer).__name__ in _MASTERS else None

    def policies(self, modules: list[Named], parameters: list[Parameter]) -> Mapping[str, Policy]:
        engines = _engines(named.module for named in modules)
        return {
            p.name: Policy(p.tensor.dtype, engine.communication_data_type) for engine in engines for p in parameters
        }

    def precision(self, computation: Computation) -> Mapping[str, Any]:
        engines = _engines(module for module, _ in computation.modules)
        engine = next(iter(engines), None)
        return {} if engine is None else {"accumulate": PRECISIONS[engine.get_data_types()[1]]}

    @contextmanager
    def another_pass(self, modules: list[Named]) -> Iterator[None]:
        """The engine's `backward` is still under way, and will end the last of these passes as it would its own."""
        patches = Patches()
        for engine in _engines(named.module for named in modules):
            boundary = engine._is_gradient_accumulation_boundary
            engine.set_gradient_accumulation_boundary(False)
            engine._backward_epilogue()
            engine.set_gradient_accumulation_boundary(boundary)
            # It divides by the microbatches where `backward` has not, but these gradients are divided already.
            patches.wrap(engine, "_backward_prologue_per_tensor", lambda _, gradient: gradient)
        try:
            yield
        finally:
            patches.remove()

    def attach(self, events: Events, patches: Patches) -> None:
        own_norms: list[Tensor] = []  # the engine drops the one of its plain clip

        def backward(engine: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if engine.fp16_enabled():
                events.loss_scaled(lambda: float(engine._get_optimizer_loss_scale()))
            return original(*args, **kwargs)

        def clip(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            own_norms.append(original(*args, **kwargs))
            return own_norms[-1]

        def step(engine: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            def outcome() -> EngineUpdate:
                norm = own_norms.pop() if own_norms else engine.get_global_grad_norm()
                return EngineUpdate(engine.gradient_clipping(), norm, skipped=not engine.was_step_applied())

            with events.engine_update(outcome):
                return original(*args, **kwargs)

        for engine in _engines(named.module for named in events.modules):
            patches.wrap(engine, "backward", partial(backward, engine))
            patches.wrap(engine, "_take_model_step", partial(step, engine))
            patches.wrap(_engine_module, "clip_grad_norm_", clip)


def _engines(modules: Iterable[nn.Module]) -> list[Any]:
    return [module for module in modules if isinstance(module, _engine_module.DeepSpeedEngine)]


def _check_supported(engine: Any) -> None:
    optimizer = engine.optimizer
    known = type(optimizer).__name__ in _MASTERS or optimizer is engine.basic_optimizer
    unsupported = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "experts": engine.has_moe_layers,
        "tensor or sequence parallelism": engine.mp_world_size > 1 or engine.sequence_parallel_size > 1,
        "offloading to NVMe": getattr(optimizer, "swap_optimizer", False),
        f"the optimizer {type(optimizer).__name__}": not known,
    }
    if found := [what for what, used in unsupported.items() if used]:
        raise InputError(f"DeepSpeed with {found[0]} is not supported")


def _parameter(name: str, owner: str, tensor: Any, masters: Mapping[int, tuple[Master, _Gradient]]) -> Parameter | None:
    if not hasattr(tensor, "ds_id"):
        return MasteredParameter(name, owner, tensor, *masters[id(tensor)]) if id(tensor) in masters else None
    frozen = (replace(_partition(tensor), held=tensor.ds_tensor, dtype=tensor.ds_tensor.dtype), lambda: None)
    return PartitionedParameter(name, owner, tensor, *masters.get(id(tensor), frozen))


def _partition(tensor: Any) -> Master:
    """ZeRO-3 cuts each parameter into equal ranges, of which the last are padded."""
    length = tensor.ds_tensor.ds_numel
    offset = min(torch.distributed.get_rank(tensor.ds_process_group) * length, tensor.ds_numel)
    return Master(offset=offset, size=min(length, tensor.ds_numel - offset))


def _in_stage_3(optimizer: Any) -> dict[int, tuple[Master, _Gradient]]:
    def find(tensor: Any) -> tuple[Master, _Gradient]:
        group, start, _ = optimizer.grad_position[optimizer.get_param_id(tensor)]
        held, part = optimizer.fp32_partitioned_groups_flat[group], _partition(tensor)
        master = replace(part, held=held, start=start, dtype=held.dtype)
        return master, lambda: optimizer._get_fp32_grad_state_partition(tensor, False)[0].view(-1)[: part.size]

    return {id(tensor): find(tensor) for group in optimizer.fp16_groups for tensor in group}


def _in_fragments(groups: list[list[Any]], flats: list[Tensor]) -> dict[int, tuple[Master, _Gradient]]:
    def find(tensor: Any, held: Tensor) -> tuple[Master, _Gradient]:
        mapping = tensor._hp_mapping
        if mapping is None:
            return Master(dtype=held.dtype), lambda: None
        own, flat = mapping.lp_fragment_address, mapping.hp_fragment_address
        master = Master(held, flat.start, own.start, own.numel, held.dtype)
        return master, lambda: mapping.get_lp_grad_fragment(tensor._index_in_param_group)

    return {id(tensor): find(tensor, held) for group, held in zip(groups, flats, strict=True) for tensor in group}


def _in_whole_copies(pairs: Iterable[tuple[Sequence[Tensor], Tensor]]) -> dict[int, tuple[Master, _Gradient]]:
    """Without ZeRO, each master holds its parameters one after another."""
    found: dict[int, tuple[Master, _Gradient]] = {}
    for tensors, held in pairs:
        start = 0
        for tensor in tensors:
            found[id(tensor)] = (Master(held, start, 0, tensor.numel(), held.dtype), partial(getattr, tensor, "grad"))
            start += tensor.numel()
    return found


_MASTERS: dict[str, Callable[[Any], dict[int, tuple[Master, _Gradient]]]] = {
    "DeepSpeedZeroOptimizer": lambda own: _in_fragments(own.bit16_groups, own.single_partition_of_fp32_groups),
    "BF16_Optimizer": lambda own: _in_fragments(own.bf16_groups, own.fp32_groups_flat_partition),
    "DeepSpeedZeroOptimizer_Stage3": _in_stage_3,
    "FP16_Optimizer": lambda own: _in_whole_copies(zip(own.fp16_groups, own.fp32_groups_flat, strict=True)),
    "FP16_UnfusedOptimizer": lambda own: _in_whole_copies(
        ([tensor], held)
        for pair in zip(own.fp16_groups, own.fp32_groups, strict=True)
        for tensor, held in zip(*pair, strict=True)
    ),
}
