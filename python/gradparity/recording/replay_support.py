"""What a replay needs of a framework, some of which a recording has to note for it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..model.modules import Named
from ..registry import AdapterPart


class ReplayStep(NamedTuple):
    """One step that is about to be replayed. Adapters add to the last two fields."""

    model: nn.Module  # the replay's own copy
    device: str
    candidate: Mapping[str, Any]  # that step's header
    is_truth: bool
    precision: dict[str, Any]  # to declare
    warnings: list[str]


class ReplaySupport(AdapterPart):
    """How to repeat a step of the framework on one device."""

    packages: tuple[str, ...] = ()  # whose collectives in a forward pass carry weights or buffers, and no rows

    def is_count(self, name: str) -> bool:
        """Whether the model's argument of this name is a count by which the loss is divided."""
        return False

    def recounts(self, name: str, inputs: Mapping[str, list[Tensor]]) -> list[int] | None:
        """That count for one rank's microbatches, under each convention in use, the usual one first."""
        return None

    def loaders(self) -> Mapping[type, Callable[[list[Any]], Any]]:
        """Classes that are iterated for batches but are no DataLoader, each with what makes one batch of several."""
        return {}

    def hidden_draws(self, modules: list[Named], device: str) -> str | None:
        """What draws random numbers that the state of PyTorch's generator does not decide."""
        return None

    def another_pass(self, modules: list[Named]) -> AbstractContextManager[None]:
        """Around a forward and backward pass that a reference adds as the loop's own backward pass returns."""
        return nullcontext()

    def replay_hints(self, device: str) -> Mapping[str, Any]:
        """Further fields of the header's `replay`, which `replaying` will find there."""
        return {}

    def replaying(self, step: ReplayStep) -> AbstractContextManager[None]:
        """Sets the framework up for a replayed step, and restores the process afterwards."""
        return nullcontext()
