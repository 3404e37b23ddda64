"""Gives the replay's optimizers the state and the settings with which a captured step began."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from statistics import mode
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..capture.reader import RankFile, assemble, keys_of
from ..errors import InputError
from ..model.modules import walk
from ..model.optimizers import plain_setting, unwrap_optimizers
from ..model.parameters import find_parameters
from .weights import moved

OptimizerFactory = Callable[[Any], Optimizer | list[Optimizer]]


def restored_optimizers(
    factory: OptimizerFactory, model: nn.Module, files: list[RankFile], warnings: list[str]
) -> list[Optimizer]:
    if not all(file.header.get("replay", {}).get("update") for file in files):
        step = files[0].header["step"]
        warnings.append(f"the update of step {step} is not replayed: it was skipped, or its state or clip is not known")
        return []
    optimizers = unwrap_optimizers(factory(model))
    names = {id(parameter.tensor): parameter.name for parameter in find_parameters(walk(model))}
    groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    if any(id(tensor) not in names for _, group in groups for tensor in group["params"]):
        raise InputError("optimizer(model) must use the parameters of the model that it is given, a copy")
    slots: dict[str, list[str]] = {}
    for key in keys_of(files, "state"):
        name, _, slot = key.rpartition("/")
        slots.setdefault(name, []).append(slot)
    settings = settings_by_name(file.header for file in files)
    for optimizer in optimizers:
        members = [[names[id(tensor)] for tensor in group["params"]] for group in optimizer.param_groups]
        captured = [[settings[name] for name in group if name in settings] for group in members]
        warnings += restore_settings(optimizer.param_groups, captured)
    for optimizer, group in groups:
        for tensor in group["params"]:
            name = names[id(tensor)]
            for slot in slots.get(name, ()):
                optimizer.state[tensor][slot] = _restored_slot(files, f"state/{name}/{slot}", tensor, group)
    return optimizers


def settings_by_name(headers: Iterable[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    """Of each parameter's optimizer. Where ranks differ, the last header prevails."""
    entries = (entry for header in headers for entry in header.get("optimizers", ()))
    return {name: entry["settings"] for entry in entries for name in entry["parameters"]}


def restore_settings(groups: list[dict[str, Any]], captured: list[list[Mapping[str, Any]]]) -> Iterator[str]:
    """Copies what a scheduler may have changed, and yields a warning for what that hides.

    `captured` has the candidate's settings for each parameter of each group. The groups themselves stay the replay's,
    so that a parameter in the wrong one still shows.
    """
    for key in dict.fromkeys(key for group in groups for key in group):
        pairs = []
        for group, members in zip(groups, captured, strict=True):
            values = [_hashable(settings.get(key)) for settings in members if key in group]
            if numbers := [value for value in values if _may_be_scheduled(key, value)]:
                # Where the candidate's differ among themselves, those that agree with the replay's are right.
                value = _hashable(plain_setting(group[key]))
                pairs.append((group, value if value in numbers else mode(numbers)))
        own = [_hashable(plain_setting(group[key])) for group, _ in pairs]
        # No scheduler makes groups alike that were made to differ, as those with and without weight decay are.
        if key != "lr" and any(value != own[0] for value in own) and all(value == pairs[0][1] for _, value in pairs):
            continue
        for (group, value), before in zip(pairs, own, strict=True):
            if value != before:
                group[key] = value
                if key != "lr":
                    yield f"{key}={value} is copied from the candidate, and so unchecked; the replay's own was {before}"


def _hashable(setting: Any) -> Any:
    return tuple(setting) if isinstance(setting, list) else setting


def _may_be_scheduled(key: str, value: Any) -> bool:
    """Numbers may, other than an epsilon. Switches such as `maximize` choose the algorithm."""
    values = value if isinstance(value, tuple) else [value]
    return not key.startswith("eps") and all(type(item) in (int, float) for item in values)


def _restored_slot(files: list[RankFile], key: str, tensor: Tensor, group: Mapping[str, Any]) -> Tensor | float:
    values = assemble(files, key)
    if any(entry.get("number") for file in files for entry in file.entries.get(key, ())):
        return values.item()
    if key.endswith("/step"):
        return values.to(tensor.device if group.get("fused") or group.get("capturable") else "cpu")
    return moved(values, tensor.device, tensor.dtype if tensor.element_size() > values.element_size() else None)
