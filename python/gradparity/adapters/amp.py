"""Loss scaling by GradScaler and ShardedGradScaler."""

from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.optim import Optimizer

from ..patching import Patches
from ..recording.events import Events
from .interface import Adapter


class AmpAdapter(Adapter):
    def attach(self, events: Events, patches: Patches) -> None:
        def scale(original: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
            scaled = original(scaler, outputs)
            if scaler.is_enabled():
                events.loss_scaled(scaler.get_scale)
            return scaled

        def unscale(original: Callable[..., None], scaler: GradScaler, optimizer: Optimizer) -> None:
            original(scaler, optimizer)
            events.unscaled(optimizer)

        def step(original: Callable[..., Any], scaler: GradScaler, optimizer: Any, *a: Any, **k: Any) -> Any:
            def overflowed() -> bool:
                found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values()
                return any(flag.item() for flag in found)

            with events.may_skip(optimizer, lambda: scaler.is_enabled() and overflowed()):
                return original(scaler, optimizer, *a, **k)

        for kind in (GradScaler, ShardedGradScaler):
            patches.wrap(kind, "scale", scale)
            patches.wrap(kind, "unscale_", unscale)
        patches.wrap(GradScaler, "step", step)
