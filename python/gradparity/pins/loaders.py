"""Sees the samples behind each batch of a DataLoader, so that a reference can collate the same ones."""

import io
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..patching import Patches
from ..recording.lines import user_lines

# The user's lines at which a loader's iterator was made, and the number of its dataset among those read there. So a
# peek, an evaluation or a pass for statistics counts apart from the training, whatever wraps the dataset.
Source = tuple[tuple[str, ...], int]
# Is given the source, the batch's number, its packed samples, and a function that collates a list of such. Returns the
# batch to use in place of the loader's own, if any.
OnBatch = Callable[[Source, int, bytes | None, Callable[[list[bytes]], Any]], Any]


class _Collated(NamedTuple):
    """Passes through a worker's queue, and the pinning of memory, as any batch does."""

    batch: Any
    samples: bytes | None


class _Collate:
    def __init__(self, collate: Callable[[Any], Any], packs: bool, source: Source) -> None:
        self.collate, self._packs, self.source = collate, packs, source

    def __call__(self, samples: Any) -> _Collated:
        packed = _pack(samples) if self._packs else None  # first, since a collator may change them
        Loaders.fetching = not self._packs
        try:
            return _Collated(self.collate(samples), packed)
        finally:
            Loaders.fetching = get_worker_info() is None


class Loaders:
    fetching = False  # a loader draws its order or reads samples, which a reference is given as they come out

    def __init__(self, on_batch: OnBatch, packs: bool) -> None:
        self._on_batch, self._packs = on_batch, packs
        self._datasets: dict[tuple[str, ...], list[Any]] = {}
        self.counts: Counter[Source] = Counter()
        Patches().wrap(_BaseDataLoaderIter, "__next__", self._next, traceable=True)

    def add(self, iterator: Any) -> None:
        """Called before the iterator has given its collator to a fetcher or to workers."""
        lines = user_lines()
        known = self._datasets.setdefault(lines, [])
        if not any(iterator._dataset is each for each in known):
            known.append(iterator._dataset)
        number = [id(each) for each in known].index(id(iterator._dataset))
        iterator._collate_fn = _Collate(iterator._collate_fn, self._packs, (lines, number))

    def _next(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        outer, Loaders.fetching = Loaders.fetching, True
        try:
            own = original(iterator)
        finally:
            Loaders.fetching = outer
        if not isinstance(own, _Collated):
            return own
        if outer or get_worker_info() is not None:  # a dataset that reads a loader
            return own.batch
        source = iterator._collate_fn.source
        self.counts[source] += 1

        def collate(packed: list[bytes]) -> Any:
            parts = [torch.load(io.BytesIO(each), weights_only=False) for each in packed]
            return iterator._collate_fn.collate(_joined(parts, iterator._auto_collation))

        fed = self._on_batch(source, self.counts[source] - 1, own.samples, collate)
        return own.batch if fed is None else fed


def _pack(samples: Any) -> bytes | None:
    """None for samples that cannot be pickled. A view would take its whole dataset along."""
    packed = io.BytesIO()
    try:
        torch.save(tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), samples), packed)
    except Exception:
        return None
    return packed.getvalue()


def _joined(parts: list[Any], are_samples: bool) -> Any:
    """Lists of samples follow each other. A dataset may also give whole batches, whose tensors are joined."""
    if len(parts) == 1:
        return parts[0]
    if are_samples and isinstance(parts[0], list):
        return [sample for part in parts for sample in part]
    return torch.utils._pytree.tree_map(
        lambda *each: torch.cat(each) if isinstance(each[0], Tensor) and each[0].ndim else each[0], *parts
    )
