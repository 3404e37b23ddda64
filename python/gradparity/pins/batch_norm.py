"""Keeps BatchNorm's statistics per rank in a reference, whose batch joins those of all ranks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..model.modules import batch_norms
from ..patching import Patches
from .batches import RestoreBatches, SaveBatches
from .pin import Pin


class SaveBatchNorms(Pin):
    def __init__(self, batches: SaveBatches) -> None:
        super().__init__(batches.run)
        self._inputs = batches.inputs

    def begin_step(self) -> None:
        session = self.run.session
        self._inputs.batch_norms = batch_norms(session.modules) if session.mesh.size("data", "pipeline") > 1 else []


class RestoreBatchNorms(Pin):
    def __init__(self, batches: RestoreBatches) -> None:
        super().__init__(batches.run)
        self._batches = batches
        self._per_rank: set[int] = set()
        Patches().wrap(nn.modules.batchnorm._BatchNorm, "forward", self._normalise, traceable=True)

    def begin_step(self) -> None:
        if self.run.is_recorded:
            names = self._batches.first_rank.batch_norms
            self._per_rank = {id(named.module) for named in self.run.session.modules if named.name in names}

    def _normalise(self, forward: Callable[..., Tensor], module: nn.Module, values: Tensor) -> Tensor:
        matches = self._batches.matches
        is_due = id(module) in self._per_rank and module.training and self._batches.is_joining
        if not is_due or not matches or len(values) % len(matches):
            return forward(module, values)
        each = len(values) // len(matches)
        if each > 1 and self._batches.joins_from > 0:
            self.run.caveat("batches", "a batch normalisation has several rows for each sample, in an unknown order")
        passes: dict[int, list[int]] = {}
        for row, match in enumerate(matches):
            passes.setdefault(id(match.origin.joined), []).extend(range(row * each, (row + 1) * each))
        order = torch.tensor([row for rows in passes.values() for row in rows], device=values.device)
        return torch.cat([forward(module, values[rows]) for rows in passes.values()])[order.argsort()]
