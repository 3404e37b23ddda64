"""Follows the top-k choices of one step's forward passes."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from .choices import Choice, Pass, Source, alignments
from .pinning import Flips, pin

_AUXILIARY = "the auxiliary loss"


class Routers:
    """Keeps the choices of each pass, or where the pass has sources, replays theirs."""

    def __init__(self) -> None:
        self.module = ""  # the last with parameters to begin its forward pass
        self.choices: list[Choice] = []  # of the last pass
        self.unpinned: set[str] = set()  # the modules whose choices had no counterpart
        self.split = False  # some term was taken over each of the other run's passes
        self._open = False
        self._sources: Sequence[Source] = ()
        self._length: int | None = None
        self._number = 0
        self._flips: dict[str, Flips] = {}
        self._repeats: dict[bytes, Tensor] = {}  # by the scores, for a checkpoint's second pass

    def begin_forward(self, sources: Sequence[Source], length: int | None) -> None:
        self.choices, self._open, self._number = [], True, 0
        self._sources, self._length = sources, length

    def end_forward(self) -> None:
        self._open = False

    def header(self) -> list[dict[str, Any]]:
        return [asdict(flips) for flips in self._flips.values() if flips.tokens]

    def choose(self, scores: Tensor, dim: int, own: Tensor) -> Tensor | None:
        """The indices to use in place of a top-k's `own`, if others."""
        if not scores.is_floating_point() or scores.ndim < 2 or dim not in (-1, scores.ndim - 1) or not own.numel():
            return None
        if not self._open:
            return self._repeats.get(_digest(scores)) if self._repeats else None
        flat, chosen = scores.detach().reshape(-1, scores.shape[-1]), own.reshape(-1, own.shape[-1])
        if not self._sources:
            self.choices.append(Choice(flat.shape[1], torch.cat([chosen, flat.gather(1, chosen).float()], 1).cpu()))
            return None
        tables = list(alignments(self._sources, self._number, len(flat), self._length))
        self._number += 1
        if not tables:
            self.unpinned.add(self.module)
        taken = pin(flat, chosen, tables, self._flips.setdefault(self.module, Flips(self.module)))
        if taken is None or taken.equal(chosen):
            return None
        self._repeats[_digest(scores)] = taken.view_as(own)
        return taken.view_as(own)

    def per_pass(self, term: Callable[[list[int], int], Tensor]) -> Tensor | None:
        """The mean of `term(rows, all rows)` over the other run's passes. None where there is no such run."""
        sources, number = self._sources, self._number
        if not self._open or not sources:
            return None
        passes: dict[Pass, list[int]] = {}
        for row, source in enumerate(sources):
            passes.setdefault(source.origin, []).append(row)
        self.module, self.split = _AUXILIARY, self.split or len(passes) > 1
        terms = []
        try:
            for rows in passes.values():
                self._sources, self._number = [sources[row] for row in rows], number
                terms.append(term(rows, len(sources)) * (len(rows) / len(sources)))
        finally:
            self._sources = sources
        return torch.stack(terms).sum(0)


def _digest(scores: Tensor) -> bytes:
    values = scores.detach().to("cpu").contiguous().view(torch.uint8)
    return hashlib.blake2b(values.numpy().tobytes()).digest()
