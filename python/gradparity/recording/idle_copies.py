"""A moving average inside the model is no part of the step, and each rank may have begun with its own."""

import os
from typing import Any

from ..model.parameters import Parameter, find_buffers
from .step import Step


def leave_out_idle_copies(step: Step) -> None:
    """Those weights that look like trained ones, but which the step neither calls nor trains."""
    held = {name for entry in step.optimizers for name in entry["parameters"]} | set(step.left_for_later)
    unused = {named.name for named in step.modules if not named.compiled} - step.entered
    active = held | step.had_gradients
    idle = [parameter for parameter in step.parameters if parameter.owner in unused and parameter.name not in active]
    trained = {_likeness(parameter) for parameter in step.parameters if idle and parameter.name in held}
    step.idle_copies = [parameter for parameter in idle if _likeness(parameter) in trained]
    if not step.idle_copies:
        return
    names = [parameter.name for parameter in step.idle_copies]
    outermost = os.path.commonprefix(names).rpartition(".")[0]
    if outermost and not any(name.startswith(f"{outermost}.") for name in step.entered):
        names += [name for name in find_buffers(step.modules) if name.startswith(f"{outermost}.")]
    for name in names:
        for kind in ("param", "grad", "updated", "buffer", "updated_buffer"):
            step.file.drop(f"{kind}/{name}")
    for parameter in step.idle_copies:
        step.left_out[f"param/{parameter.name}"] = "it is like a trained weight, but is neither called nor trained"


def _likeness(parameter: Parameter) -> tuple[Any, ...]:
    return *parameter.name.split(".")[-2:], parameter.value().layout.shape
