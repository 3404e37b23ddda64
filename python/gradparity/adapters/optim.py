"""The optimizers of `torch.optim`, and ZeroRedundancyOptimizer around them."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..model.parameters import Parameter
from ..patching import Patches
from ..recording.events import Events
from ..recording.operators import eager
from .interface import Adapter


class OptimAdapter(Adapter):
    def optimizer_state(self, optimizer: Optimizer, parameter: Parameter) -> Mapping[str, Any] | None:
        # ZeroRedundancyOptimizer keeps each parameter's state on one rank, in an inner optimizer.
        inner = getattr(optimizer, "optim", None)
        return inner.state.get(parameter.tensor, {}) if isinstance(inner, Optimizer) else None

    def attach(self, events: Events, patches: Patches) -> None:
        def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
            watched = events.begin_update(optimizer, closure if callable(closure) else None)
            if watched is None:
                return None
            if "closure" in kwargs:
                return args, {**kwargs, "closure": watched}
            return (args[0], watched, *args[2:]), kwargs

        def after(*_: Any) -> None:
            events.end_update()

        patches.hold(register_optimizer_step_pre_hook(eager(before)))
        patches.hold(register_optimizer_step_post_hook(eager(after)))
