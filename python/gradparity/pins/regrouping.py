"""Deals the job's samples and random numbers out anew, for a run with other ranks or other microbatches.

The job's batches are one stream: the first of each data rank, then the second of each, and so on. So are this run's.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import GradparityError
from ..model.mesh import Mesh
from .saved_inputs import SavedInputs

_V = TypeVar("_V")


class Share(NamedTuple):
    """Of the rows of one of the job's batches or draws."""

    start: Fraction = Fraction(0)
    stop: Fraction = Fraction(1)

    def of(self, rows: int) -> slice:
        return slice(math.floor(self.start * rows), math.floor(self.stop * rows))


class Regrouping:
    """`again` has the run start anew, once it knows its `data_axes` or the `stretch` of its batches to be others."""

    def __init__(
        self, data_axes: Sequence[Sequence[int]] | None, stretch: str | None, again: Callable[..., NoReturn]
    ) -> None:
        self._data_axes, self._again = data_axes, again
        self.stretch, self._is_stretched = Fraction(stretch or 1), stretch is not None
        self._widths: dict[Hashable, Fraction] = {}  # of this run's batches in the job's, by their source
        self._dealt_for: set[tuple[int, int]] = set()

    @property
    def place(self) -> tuple[int, int]:
        """This rank's index among the data ranks, and their number. A loop reads before its mesh is known."""
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        index, count = 0, 1
        for stride, size in [(1, world)] if self._data_axes is None else self._data_axes:
            index, count = index * size + rank // stride % size, count * size
        return index, count

    def deal(
        self,
        ranks: list[SavedInputs],
        item_of: Callable[[SavedInputs, int], _V | None],
        key: Hashable,
        number: int,
        width: Callable[[_V], Fraction],
    ) -> list[tuple[_V, Share]] | None:
        """The parts of this rank's item with that number. `width` tells from one of the job's how many it takes."""
        index, count = self.place
        if key not in self._widths:
            if (some := item_of(ranks[0], number)) is None:
                return None
            self._widths[key] = width(some)
        self._dealt_for.add((index, count))
        start, stop = ((number * count + index + end) * self._widths[key] for end in (0, 1))
        parts = []
        for place in range(math.floor(start), math.ceil(stop)):
            if (item := item_of(ranks[place % len(ranks)], place // len(ranks))) is None:
                return None
            parts.append((item, Share(max(start - place, Fraction(0)), min(stop - place, Fraction(1)))))
        return parts

    def expect_mesh(self, mesh: Mesh) -> None:
        if self._data_axes is None:
            self._data_axes = [[axis.stride, axis.size] for axis in mesh.axes if axis.role == "data"]
            if self._dealt_for - {self.place}:
                self._again(data_axes=self._data_axes)

    def expect_rows(self, own: int, job: int) -> None:
        """In a step: those of this rank, and of all the job's ranks."""
        if not self._is_stretched and self._dealt_for and 0 < own * self.place[1] != job > 0:
            if job % self.place[1]:
                raise GradparityError(
                    f"its {self.place[1]} data ranks cannot take equal shares of the other run's {job} rows in a step; "
                    "choose a global batch that both numbers of ranks divide"
                )
            self._again(data_axes=self._data_axes, stretch=str(Fraction(job, own * self.place[1])))
        self._is_stretched = True


def count_of(samples: Any) -> int:
    """In a list of samples, or in a whole batch that a data set has given."""
    if isinstance(samples, list):
        return len(samples)
    return next((len(leaf) for leaf in tree_leaves(samples) if isinstance(leaf, Tensor) and leaf.ndim), 1)


def share_of(samples: Any, share: Share) -> Any:
    if share == Share():
        return samples
    rows = share.of(count_of(samples))
    return (
        samples[rows]
        if isinstance(samples, list)
        else tree_map_only(Tensor, lambda t: t[rows] if t.ndim else t, samples)
    )
