"""What a capture says about optimizers."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import InputError
from ..registry import AdapterPart, active, first
from .parameters import Parameter

_NOT_ELEMENTWISE = ("Adafactor", "LBFGS", "Muon")
_MEMBERS = ("params", "param_names")  # of a group, beside its settings


def unwrap_optimizers(given: Any) -> list[Optimizer]:
    """The optimizers that really step, inside wrappers that keep one as their `optimizer`."""
    found = []
    for optimizer in given if isinstance(given, (list, tuple)) else [] if given is None else [given]:
        members = first(adapter.members(optimizer) for adapter in active(OptimizerStorage))
        if members is not None:
            found += members
            continue
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {type(optimizer)}")
        found.append(optimizer)
    return found


def is_container(optimizer: Optimizer) -> bool:
    return first(adapter.members(optimizer) for adapter in active(OptimizerStorage)) is not None


def held_tensors(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def among(parameters: list[Parameter], tensors: list[Tensor]) -> list[Parameter]:
    wanted = set(map(id, tensors))
    return [parameter for parameter in parameters if id(parameter.tensor) in wanted or id(parameter.held) in wanted]


def describe_optimizer(optimizer: Optimizer, parameters: list[Parameter]) -> Iterator[dict[str, Any]]:
    """One entry of the header's `optimizers` for each distinct choice of settings."""
    names: dict[int, list[str]] = {}
    for parameter in parameters:
        names.setdefault(id(parameter.held), []).append(parameter.name)
    entries: dict[str, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        settings = {
            name: plain
            for name, value in group.items()
            if name not in _MEMBERS and (plain := plain_setting(value)) is not None
        }
        entry = entries.setdefault(
            repr(settings), {"name": type(optimizer).__name__, "parameters": [], "settings": settings}
        )
        entry |= _kernel_of(optimizer, group)
        entry["parameters"] += [name for tensor in group["params"] for name in names.get(id(tensor), ())]
        if others := sum(id(tensor) not in names for tensor in group["params"]):
            entry["others"] = entry.get("others", 0) + others
    return iter(entries.values())


def _kernel_of(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[str, str]:
    """Where an element's update has the same bits in any shard. A CPU's fused loops round their last few otherwise."""
    kind = type(getattr(optimizer, "optim", optimizer))
    is_elementwise = kind.__module__.startswith("torch.optim.") and kind.__name__ not in _NOT_ELEMENTWISE
    if not is_elementwise or (group.get("fused") and any(tensor.is_cpu for tensor in group["params"])):
        return {}
    return {"kernel": " ".join([kind.__name__, *(how for how in ("foreach", "fused") if group.get(how))])}


def state_of(optimizer: Optimizer, parameter: Parameter) -> Iterator[tuple[str, Tensor | None, bool]]:
    """Each slot's name, its values if they are numbers, and whether the optimizer keeps it as a Python number."""
    kept = first(adapter.optimizer_state(optimizer, parameter) for adapter in active(OptimizerStorage))
    state = optimizer.state.get(parameter.held, {}) if kept is None else kept
    for slot, value in state.items():
        if isinstance(value, (int, float)):
            yield str(slot), torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64), True
        elif value is not None:
            yield str(slot), value if isinstance(value, Tensor) else None, False


def plain_setting(value: Any) -> Any:
    """A setting as JSON holds it, or None."""
    if type(value) is Tensor and value.ndim == 0:
        value = value.item()
    if isinstance(value, (tuple, list)):
        items = [plain_setting(item) for item in value]
        return None if None in items else items
    return value if isinstance(value, (int, str)) or (isinstance(value, float) and math.isfinite(value)) else None


class OptimizerStorage(AdapterPart):
    """Where a framework keeps its optimizers, and their state."""

    def members(self, optimizer: Any) -> list[Optimizer] | None:
        """If it only steps other optimizers, those. An empty list is for an engine that reports its own updates."""
        return None

    def optimizer_state(self, optimizer: Optimizer, parameter: Parameter) -> Mapping[str, Any] | None:
        """The local state by slot, where it is kept elsewhere than in the optimizer's `state`."""
        return None
