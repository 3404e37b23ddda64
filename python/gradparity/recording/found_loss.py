"""Finds a step's loss and its number of terms, for a loop that logs neither."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.tensors import local_of
from ..registry import active, first
from .lifecycle import LifeCycle, Phase
from .loss_terms import Terms, main_terms, reductions_of
from .losses import Losses, scalar
from .operators import Observer
from .replay_support import ReplaySupport
from .rows import is_count


class Root(NamedTuple):
    """What one backward pass started from, without the loss scale."""

    value: Tensor
    size: float = 0  # of its terms, were none to cancel
    terms: Terms = Terms()  # the main ones, with the loss scale
    reductions: tuple[Terms, ...] = ()  # all


class FoundLoss:
    """The loss is what each backward pass starts from.

    Its terms are counted as the framework counts them, where that passes a count to the model, and are otherwise the
    targets of the cross entropies.
    """

    def __init__(self, life: LifeCycle) -> None:
        self._life = life
        self.roots: list[Root | None] = []
        self._sizes: dict[int, Tensor] = {}  # of the terms of this microbatch's reductions, by their nodes
        self._count: float | None = None  # that the model was given in this microbatch
        self._targets: dict[int, int] = {}  # by microbatch
        self._recounts: dict[int, list[int]] = {}  # and by convention
        self._given = 0.0

    def observers(self) -> dict[str, Observer]:
        sums = dict.fromkeys(("sum", "mean", "sum.dim_IntList", "mean.dim"), self._measure)
        return sums | dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), self._count_targets)

    def begin_forward(self, inputs: dict[str, Tensor]) -> None:
        own = {name: [local_of(values)] for name, values in inputs.items()}
        for name, values in inputs.items():
            if is_count(name) and values.numel():
                self._count = float(local_of(values).flatten()[0])
            if counts := first(adapter.recounts(name, own) for adapter in active(ReplaySupport)):
                self._recounts[self._life.microbatch or 0], self._given = counts, float(values.flatten()[0])

    def begin_backward(self, root: Tensor | None, loss_scale: float) -> None:
        self.roots.append(None if root is None else self.describe(root, loss_scale))
        self._sizes, self._count = {}, None

    def describe(self, root: Tensor, loss_scale: float) -> Root:
        """Of the microbatch under way."""
        reductions, sizes = reductions_of(root), self._sizes
        size = sum(terms.share * float(sizes[terms.node]) for terms in reductions if terms.node in sizes)
        return Root(
            scalar(root) / loss_scale, size / loss_scale, main_terms(reductions, self._count), tuple(reductions)
        )

    def is_for_summing(self, ranks: int) -> bool:
        """Whether the ranks' losses are to be added: they are plain sums, or means that are divided by the ranks."""
        terms = [root.terms for root in self.roots if root is not None]
        if all(each.kind == "sum" and not each.divisors for each in terms):
            return bool(terms)
        return math.isclose(sum(each.share * each.mean_of for each in terms) * ranks, 1, rel_tol=1e-5)

    def put_together(self, roots: list[Root], terms: list[int]) -> None:
        """In place of what was seen, where a reference has weighed several of the job's microbatches into each."""
        self.roots, self._recounts, self._targets = list(roots), {}, dict(enumerate(terms))

    def log_into(self, losses: Losses) -> None:
        roots = [root for root in self.roots if root is not None]
        if roots and len(roots) == len(self.roots):
            losses.logged, losses.tokens = [root.value for root in roots], [scalar(count) for count in self.terms()]
            losses.size = sum(root.size for root in roots)

    def terms(self) -> list[int]:
        """Of each microbatch; empty unless all were counted."""
        passes = list(range(len(self.roots)))
        if passes and list(self._recounts) == passes:
            conventions = list(zip(*self._recounts.values(), strict=False))
            return list(next((counts for counts in conventions if sum(counts) == self._given), conventions[0]))
        return list(self._targets.values()) if list(self._targets) == passes else []

    def _measure(self, arguments: dict[str, Any]) -> None:
        terms, dims = arguments["self"], arguments.get("dim")
        is_whole = not dims or terms.numel() == math.prod(terms.shape[dim] for dim in dims if terms.ndim)
        if self._life.phase is Phase.FORWARD and terms.requires_grad and terms.layout == torch.strided and is_whole:
            # Autograd has just made the node. A mean calls a sum, whose terms are the same.
            self._sizes[torch._C._autograd._get_sequence_nr() - 1] = torch.linalg.vector_norm(terms.detach().float(), 1)

    def _count_targets(self, arguments: dict[str, Any]) -> None:
        if self._life.phase is Phase.FORWARD and arguments["self"].requires_grad:
            count = int((arguments["target"] != arguments["ignore_index"]).sum())
            microbatch = self._life.microbatch or 0
            self._targets[microbatch] = self._targets.get(microbatch, 0) + count
