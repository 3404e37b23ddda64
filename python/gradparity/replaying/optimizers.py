"""Gives the replay's optimizers the state with which a captured step began."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..capture.reader import RankFile, assemble, keys_of
from ..errors import InputError, say
from ..model.modules import walk
from ..model.optimizers import unwrap_optimizers
from ..model.parameters import find_parameters
from .weights import moved

OptimizerFactory = Callable[[Any], Optimizer | list[Optimizer]]


def restored_optimizers(factory: OptimizerFactory, model: nn.Module, files: list[RankFile]) -> list[Optimizer]:
    header = files[0].header
    if not all(file.header.get("replay", {}).get("update") for file in files):
        say(f"the update of step {header['step']} is not replayed: it was skipped, or its state or clip is not known")
        return []
    optimizers = unwrap_optimizers(factory(model))
    names = {id(parameter.tensor): parameter.name for parameter in find_parameters(walk(model))}
    rates = {name: e["settings"].get("lr") for e in header.get("optimizers", ()) for name in e["parameters"]}
    slots: dict[str, list[str]] = {}
    for key in keys_of(files, "state"):
        name, _, slot = key.rpartition("/")
        slots.setdefault(name, []).append(slot)
    for optimizer, group in ((each, group) for each in optimizers for group in each.param_groups):
        for tensor in group["params"]:
            if id(tensor) not in names:
                raise InputError("optimizer(model) must use the parameters of the model that it is given, a copy")
            name = names[id(tensor)]
            if rates.get(name) is not None:  # a scheduler's doing
                group["lr"] = rates[name]
            for slot in slots.get(name, ()):
                key = f"state/{name}/{slot}"
                values = assemble(files, key)
                if any(entry.get("number") for file in files for entry in file.entries.get(key, ())):
                    optimizer.state[tensor][slot] = values.item()
                elif slot == "step":
                    on_device = group.get("fused") or group.get("capturable")
                    optimizer.state[tensor][slot] = values.to(tensor.device if on_device else "cpu")
                else:
                    wide = tensor.dtype if tensor.element_size() > values.element_size() else None
                    optimizer.state[tensor][slot] = moved(values, tensor.device, wide)
    return optimizers
