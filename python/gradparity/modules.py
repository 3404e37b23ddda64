"""Sees through the wrappers around a model's modules."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch._dynamo import OptimizedModule
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

# By type and not by name alone, since a model may have a child of its own that is called `module`.
_WRAPPERS: tuple[tuple[type, str], ...] = (
    (nn.parallel.DistributedDataParallel, "module"),
    (nn.DataParallel, "module"),
    (FullyShardedDataParallel, "_fsdp_wrapped_module"),
    (ActivationWrapper, "_checkpoint_wrapped_module"),
    (OptimizedModule, "_orig_mod"),
)


@dataclass(frozen=True)
class Named:
    name: str  # as in the unwrapped model; a wrapper shares the name of what it wraps
    module: nn.Module
    compiled: bool  # its hooks would run inside torch.compile


def walk(model: nn.Module) -> list[Named]:
    """Every module once, parents first."""
    seen: set[int] = set()

    def visit(name: str, module: nn.Module, compiled: bool) -> Iterator[Named]:
        if id(module) in seen:
            return
        seen.add(id(module))
        compiled = compiled or module._compiled_call_impl is not None
        yield Named(name, module, compiled)
        wrapped = next((child for kind, child in _WRAPPERS if isinstance(module, kind)), None)
        for label, child in module._modules.items():
            if child is not None:
                child_name = name if label == wrapped else join(name, label)
                yield from visit(child_name, child, compiled or isinstance(module, OptimizedModule))

    return list(visit("", model, False))


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def fsdp2_groups(module: nn.Module) -> list[Any]:
    """The parameter groups that `fully_shard` made for this module."""
    if not isinstance(module, FSDPModule):
        return []
    state: Any = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def layout_dependent(modules: list[Named], data_ranks: int) -> Iterator[str]:
    """Warnings about modules that compute something else under another layout by right."""
    training = [named for named in modules if named.module.training]
    for named in training:
        module = named.module
        rate = module.p if isinstance(module, nn.modules.dropout._DropoutNd) else None
        # Attention keeps its rate as a number.
        rates = (rate, *(vars(module).get(name) for name in ("dropout", "attention_dropout")))
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            yield f"dropout is on, in {named.name or 'the model'} for one; no two layouts agree unless its rate is 0"
            break
    for named in training if data_ranks > 1 else ():
        if isinstance(named.module, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)):
            yield f"{named.name} normalises over this rank's rows alone; use SyncBatchNorm, or eval() for a comparison"
            break


def accelerate_precision(modules: list[Named]) -> str | None:
    """The autocast that accelerate put inside the model's `forward`, where no hook sees it if that is compiled."""
    state = sys.modules.get("accelerate.state")
    if state is None or not any("_original_forward" in vars(named.module) for named in modules):
        return None
    precision: str | None = state.AcceleratorState._shared_state.get("_mixed_precision")
    return precision
