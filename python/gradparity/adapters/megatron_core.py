"""megatron-core: its tensor and sequence parallelism, its DDP, and its optimizers with their master weights."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..capture.layout import Layout, equal_cut
from ..capture.precision import PRECISIONS
from ..errors import InputError
from ..model.instances import instances_of
from ..model.masters import Master, MasteredParameter
from ..model.mesh import Evidence, Group, Mesh, wrapper_groups
from ..model.modules import Named, join, of_type
from ..model.parameters import Claim, Layouts, Parameter
from ..recording.events import Events
from ..recording.patches import Patches
from .interface import Adapter, Computation, EngineUpdate, Policy

_core: Any = sys.modules["megatron.core"]
_optimizers: Any = sys.modules["megatron.core.optimizer.optimizer"]
_Ddp: Any = _core.distributed.DistributedDataParallel


class MegatronCoreAdapter(Adapter):
    def __init__(self) -> None:
        self._found: WeakKeyDictionary[nn.Module, list[Any]] = WeakKeyDictionary()

    def wrapped_child(self, module: nn.Module) -> str | None:
        return "module" if isinstance(module, (_Ddp, _core.transformer.module.Float16Module)) else None

    def claims(self, modules: list[Named]) -> Iterator[Claim]:
        for wrapper in of_type(modules, _Ddp):
            _check_supported(wrapper)
            optimizers = self._optimizers_of(wrapper)
            for named in modules:
                for label, tensor in named.module._parameters.items():
                    if tensor is not None and (master := _master_of(tensor, optimizers)):
                        gradient = partial(getattr, tensor, "main_grad")
                        yield Claim(
                            named.module,
                            label,
                            MasteredParameter(join(named.name, label), named.name, tensor, master, gradient),
                        )

    def groups(self, modules: list[Named], specs: Sequence[Any]) -> Iterator[Group]:
        for wrapper in of_type(modules, _Ddp):
            yield from wrapper_groups("dp", [wrapper.dp_group])
            yield Group(sorted(dist.get_process_group_ranks(wrapper.tp_group)), "tp", "tensor", Evidence.CUT)

    def layouts(self, parameter: Parameter, mesh: Mesh, declared: Layout | None) -> Layouts | None:
        tensor: Any = parameter.tensor
        if declared is not None or not getattr(tensor, "tensor_model_parallel", False) or mesh.size("tensor") == 1:
            return None
        return Layouts.alike(equal_cut(tensor.shape, tensor.partition_dim, tensor.partition_stride, *_place(mesh)))

    def members(self, optimizer: Any) -> list[Optimizer] | None:
        return [] if isinstance(optimizer, _optimizers.MegatronOptimizer) else None

    def output_layout(self, module: Any, output: Tensor, mesh: Mesh) -> tuple[Layout, int] | None:
        """A layer's output is [positions, rows, features]."""
        if not isinstance(module, _core.transformer.TransformerLayer):
            return None
        cut = module.config.sequence_parallel and mesh.size("tensor") > 1
        return equal_cut(output.shape, 0, 1, *_place(mesh)) if cut else Layout.whole(output.shape), 1

    def policies(self, modules: list[Named], parameters: list[Parameter]) -> Mapping[str, Policy]:
        buffers = {p.name: getattr(p.tensor, "main_grad", None) for p in parameters if of_type(modules[:2], _Ddp)}
        return {name: Policy(None, buffer.dtype) for name, buffer in buffers.items() if buffer is not None}

    def precision(self, computation: Computation) -> Mapping[str, Any]:
        buffers = [each for module, _ in computation.modules if isinstance(module, _Ddp) for each in module.buffers]
        return (
            {"accumulate": PRECISIONS[max((each.grad_dtype for each in buffers), key=lambda t: torch.finfo(t).eps)]}
            if buffers
            else {}
        )

    def attach(self, events: Events, patches: Patches) -> None:
        def scale(original: Callable[..., Tensor], optimizer: Any, loss: Tensor) -> Tensor:
            events.loss_scaled(lambda: float(optimizer.get_loss_scale()))
            return original(optimizer, loss)

        def step(original: Callable[..., Any], optimizer: Any) -> Any:
            # The chained optimizer does not call its members' `step`.
            with events.engine_update(lambda: _outcome(optimizer, *result)):
                result = original(optimizer)
            return result

        if of_type(events.modules, _Ddp):
            patches.wrap(_optimizers.MegatronOptimizer, "scale_loss", scale)
            for kind in (_optimizers.ChainedOptimizer, _optimizers.MixedPrecisionOptimizer, _optimizers.FP32Optimizer):
                patches.wrap(kind, "step", step)

    def _optimizers_of(self, wrapper: nn.Module) -> list[Any]:
        """The model does not know them."""
        if not self._found.get(wrapper):
            every = instances_of(_optimizers.MegatronOptimizer)
            self._found[wrapper] = [each for each in every if not isinstance(each, _optimizers.ChainedOptimizer)]
        return self._found[wrapper]


def _place(mesh: Mesh) -> tuple[int, int]:
    (axis,) = mesh.names("tensor")
    return mesh.places()[axis]


def _check_supported(wrapper: Any) -> None:
    sizes = {
        "pipeline": wrapper.pp_group.size(),
        "context": wrapper.dp_cp_group.size() // wrapper.dp_group.size(),
        "expert": wrapper.ep_group.size(),
    }
    for kind in (kind for kind, size in sizes.items() if size > 1):
        raise InputError(f"Megatron's {kind} parallelism is not supported yet; run with that size at 1")


def _master_of(tensor: Any, optimizers: list[Any]) -> Master | None:
    """None for a parameter that its optimizer holds as it is."""
    cutting = [each for each in optimizers if hasattr(each, "model_param_gbuf_map")]
    for optimizer in (each for each in cutting if tensor in each.model_param_gbuf_map):
        if optimizer.config.use_precision_aware_optimizer:
            raise InputError("Megatron's precision-aware optimizer is not supported")
        group, index = optimizer.model_param_group_index_map[tensor]
        own = optimizer._get_model_param_range_map(tensor)["param"]
        return Master(optimizer.optimizer.param_groups[group]["params"][index], 0, own.start, own.size)
    if any(tensor in buffer.param_index_map for optimizer in cutting for buffer in optimizer.buffers):
        return Master()
    held = getattr(tensor, "main_param", None)
    return None if held is None else Master(held, 0, 0, tensor.numel())


def _outcome(optimizer: Any, done: bool, norm: Any, *_: Any) -> EngineUpdate:
    max_norm = optimizer.config.clip_grad
    return EngineUpdate(max_norm, norm if max_norm > 0 else None, skipped=not done)


ADAPTER = MegatronCoreAdapter()
