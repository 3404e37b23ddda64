"""megatron-core: its parallel layers, stages and experts, its DDP, and its optimizers with their master weights."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..capture.layout import Layout, equal_cut
from ..capture.precision import PRECISIONS
from ..errors import InputError
from ..model.masters import Master, MasteredParameter
from ..model.mesh import Evidence, Group, Mesh, wrapper_groups
from ..model.modules import Named, instances_of, join, of_type, wrappers
from ..model.parameters import Claim, Layouts, Parameter
from ..patching import Patches
from ..recording.events import Events
from ..recording.losses import backward_root, root_tensor
from .interface import Adapter, Computation, EngineUpdate, Policy

_core: Any = sys.modules["megatron.core"]
_optimizers: Any = sys.modules["megatron.core.optimizer.optimizer"]
_Ddp: Any = _core.distributed.DistributedDataParallel
# Wrappers that have never run in the tests, and keep their shards in buffers of their own.
_SHARDING = (
    "MegatronFSDP",
    "FullyShardedDataParallelV1",
    "FullyShardedDataParallelV2",
    "TorchFullyShardedDataParallel",
)
_OUTPUT, _EMBEDDING = "output_layer.weight", "embedding.word_embeddings.weight"


class MegatronCoreAdapter(Adapter):
    def __init__(self) -> None:
        self._found: WeakKeyDictionary[nn.Module, list[Any]] = WeakKeyDictionary()
        self._cut_over = WeakIdKeyDictionary()  # a process group, by weight

    def wrapped_child(self, module: nn.Module) -> str | None:
        return "module" if isinstance(module, (_Ddp, _core.transformer.module.Float16Module)) else None

    def labels(self, module: Any) -> Iterator[tuple[nn.Module, str]]:
        """Each stage counts its layers from 0, and each rank its experts."""
        if isinstance(module, nn.ModuleList):
            layers: list[Any] = [layer for layer in module if isinstance(layer, _core.transformer.TransformerLayer)]
            yield from ((layer, str(layer.layer_number - 1)) for layer in layers)
        elif _is_of(module, "SequentialMLP"):
            first = module.ep_group.rank() * module.num_local_experts
            yield from ((expert, str(first + index)) for index, expert in enumerate(module.local_experts))

    def claims(self, modules: list[Named]) -> Iterator[Claim]:
        for named in modules:
            if any(_is_of(named.module, name) for name in _SHARDING):
                raise InputError(
                    f"Megatron's {type(named.module).__name__} is not supported; use its distributed optimizer"
                )
        for wrapper in of_type(modules, _Ddp)[:1]:
            _check_supported(wrapper, modules)
            optimizers = self._optimizers_of(wrapper)
            for named in modules:
                for label, tensor in named.module._parameters.items():
                    if tensor is not None:
                        self._cut_over[tensor] = getattr(named.module, "tp_group", None) or wrapper.tp_group
                        yield Claim(named.module, label, _parameter(named, label, tensor, optimizers))

    def groups(self, modules: list[Named], specs: Sequence[Any]) -> Iterator[Group]:
        for wrapper in of_type(modules, _Ddp)[:1]:
            yield Group(_ranks_of(wrapper.ep_group), "ep", "expert")
            yield from wrapper_groups("dp", [wrapper.dp_group])
            yield Group(_ranks_of(wrapper.tp_group), "tp", "tensor", Evidence.CUT)
            yield Group(_ranks_of(wrapper.pp_group), "pp", "pipeline", Evidence.CUT)
        # A model may also be trained with no wrapper, or with PyTorch's.
        for block in [] if of_type(modules, _Ddp) else of_type(modules, _core.transformer.TransformerLayer)[:1]:
            yield Group(_ranks_of(block.pg_collection.tp), "tp", "tensor", Evidence.CUT)

    def stage_of(self, module: Any) -> int | None:
        if not isinstance(module, _Ddp):
            return None
        lap = getattr(wrappers(module)[-1], "vp_stage", None) or 0
        return int(lap * module.pp_group.size() + module.pp_group.rank())

    def stages_beside(self, called: nn.Module) -> list[nn.Module] | None:
        if not isinstance(called, _Ddp) or not called.config.virtual_pipeline_model_parallel_size:
            return None
        own = [each for each in instances_of(_Ddp) if each.config is called.config or each.config == called.config]
        return sorted(own, key=lambda each: self.stage_of(each) or 0)

    def layouts(self, parameter: Parameter, mesh: Mesh, declared: Layout | None) -> Layouts | None:
        tensor: Any = parameter.tensor
        if declared is not None or not getattr(tensor, "tensor_model_parallel", False):
            return None
        # Experts have a tensor-parallel size of their own.
        group = self._cut_over.get(tensor)
        size, index = _place(mesh) if group is None else (group.size(), group.rank())
        cut = (tensor.partition_dim, tensor.partition_stride, size, index)
        return Layouts.alike(equal_cut(tensor.shape, *cut)) if size > 1 else None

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

        def backward(original: Callable[..., None], output: Tensor, weights: Tensor | None) -> None:
            with events.backward(lambda: backward_root(output, weights), root_tensor(output, weights)):
                original(output, weights)

        def communicate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            events.begin_schedule()  # a later stage receives before it calls the model
            return original(*args, **kwargs)

        if of_type(events.modules, _Ddp):
            # Where outputs are freed early, it calls autograd's engine directly.
            patches.wrap(import_module("megatron.core.pipeline_parallel.schedules"), "custom_backward", backward)
            sender = import_module("megatron.core.pipeline_parallel.p2p_communication").P2PCommunicator
            patches.wrap(sender, "_communicate", communicate)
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
    return mesh.size("tensor"), mesh.index("tensor")


def _ranks_of(group: dist.ProcessGroup) -> list[int]:
    return sorted(dist.get_process_group_ranks(group))


def _is_of(module: nn.Module, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("megatron.") for kind in type(module).__mro__)


def _parameter(named: Named, label: str, tensor: Any, optimizers: list[Any]) -> Parameter:
    name = join(named.name, label)
    if getattr(tensor, "shared_embedding", False) and name.endswith(_OUTPUT):  # the last stage's copy of a tied weight
        name = name.removesuffix(_OUTPUT) + _EMBEDDING
    if master := _master_of(tensor, optimizers):
        return MasteredParameter(name, named.name, tensor, master, partial(getattr, tensor, "main_grad"))
    return Parameter(name, named.name, tensor)


def _check_supported(wrapper: Any, modules: list[Named]) -> None:
    """Both need Transformer Engine, which has never run in the tests."""
    if wrapper.dp_cp_group.size() > wrapper.dp_group.size():
        raise InputError("Megatron's context parallelism is not supported yet; run with that size at 1")
    layers: list[Any] = [named.module for named in modules if _is_of(named.module, "MoELayer")]
    if wrapper.ep_group.size() > 1 and not all(_is_of(layer.experts, "SequentialMLP") for layer in layers):
        raise InputError(
            "Megatron's grouped experts are not supported under expert parallelism; turn moe_grouped_gemm off"
        )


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
