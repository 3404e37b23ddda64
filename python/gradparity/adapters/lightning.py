"""Lightning, under either of its names."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..model.mesh import Group, wrapper_groups
from ..model.modules import Named
from ..patching import Patches
from ..recording.calls import Invocation
from ..recording.events import Events
from .interface import Adapter


class LightningAdapter(Adapter):
    def joins_late(self, modules: list[Named]) -> bool:
        return any(module._trainer is None for module in _lightning_modules(modules))

    def groups(self, modules: list[Named], specs: Sequence[Any]) -> Iterable[Group]:
        # `record` around `fit` is given the module before the trainer wraps it.
        wrappers = [module._trainer.strategy.model for module in _lightning_modules(modules) if module._trainer]
        return wrapper_groups("ddp", (w.process_group for w in wrappers if isinstance(w, DistributedDataParallel)))

    def attach(self, events: Events, patches: Patches) -> None:
        # Only a wrapper calls the module itself, so the forward pass is the training step, and its input the batch.
        def training_step(original: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
            def batch(invocation: Invocation) -> dict[str, Any]:
                return {"batch": invocation.args[:1]}

            return events.call_model(partial(original, strategy), strategy.training_step, args, kwargs, batch)

        for package in _packages() if any(_lightning_modules(events.modules)) else ():
            patches.wrap(package.strategies.Strategy, "training_step", training_step)

    def find_model(self, found: Callable[[nn.Module], None], patches: Patches) -> None:
        def advance(original: Callable[..., Any], loop: Any, *args: Any, **kwargs: Any) -> Any:
            found(loop.trainer.strategy.model)
            return original(loop, *args, **kwargs)

        for package in _packages():
            patches.wrap(package.loops._TrainingEpochLoop, "advance", advance)


def _packages() -> list[Any]:
    return [sys.modules[name] for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]


def _lightning_modules(modules: list[Named]) -> Iterator[Any]:
    kinds = tuple(package.LightningModule for package in _packages())
    return (named.module for named in modules if not named.name and isinstance(named.module, kinds))
