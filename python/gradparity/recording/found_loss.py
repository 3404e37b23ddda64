"""Finds a step's loss and its number of terms, for a loop that logs neither."""

from typing import Any

from torch import Tensor

from ..model.tensors import local_of
from ..registry import active, first
from .lifecycle import LifeCycle, Phase
from .losses import Losses, scalar
from .operators import Observer
from .replay_support import ReplaySupport


class FoundLoss:
    """The loss is what each backward pass starts from.

    Its terms are counted as the framework counts them, where that passes a count to the model, and are otherwise the
    targets of the cross entropies.
    """

    def __init__(self, life: LifeCycle) -> None:
        self._life = life
        self._roots: list[Tensor | None] = []
        self._targets: dict[int, int] = {}  # by microbatch
        self._recounts: dict[int, list[int]] = {}  # and by convention
        self._given = 0.0

    def observers(self) -> dict[str, Observer]:
        return dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), self._count)

    def begin_forward(self, inputs: dict[str, Tensor]) -> None:
        own = {name: [local_of(values)] for name, values in inputs.items()}
        for name, values in inputs.items():
            if counts := first(adapter.recounts(name, own) for adapter in active(ReplaySupport)):
                self._recounts[self._life.microbatch or 0], self._given = counts, float(values.flatten()[0])

    def begin_backward(self, root: Tensor | None, loss_scale: float) -> None:
        self._roots.append(None if root is None else scalar(root) / loss_scale)

    def log_into(self, losses: Losses) -> None:
        roots = [root for root in self._roots if root is not None]
        if roots and len(roots) == len(self._roots):
            losses.logged, losses.tokens = roots, [scalar(count) for count in self._terms()]

    def _terms(self) -> list[int]:
        passes = list(range(len(self._roots)))
        if passes and list(self._recounts) == passes:
            conventions = list(zip(*self._recounts.values(), strict=False))
            return list(next((counts for counts in conventions if sum(counts) == self._given), conventions[0]))
        return list(self._targets.values()) if list(self._targets) == passes else []

    def _count(self, arguments: dict[str, Any]) -> None:
        if self._life.phase is Phase.FORWARD and arguments["self"].requires_grad:
            count = int((arguments["target"] != arguments["ignore_index"]).sum())
            microbatch = self._life.microbatch or 0
            self._targets[microbatch] = self._targets.get(microbatch, 0) + count
