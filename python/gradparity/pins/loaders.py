"""Sees the samples behind each batch of a DataLoader, so that a reference can collate the same ones."""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

from ..patching import Patches
from ..recording.lines import user_lines
from ..recording.replay_support import ReplaySupport
from ..registry import active

# The user's lines at which a loader's iterator was made, and the number of its dataset among those read there. So a
# peek, an evaluation or a pass for statistics counts apart from the training, whatever wraps the dataset.
Source = tuple[tuple[str, ...], int]
# Is given the source, the batch's number, its packed samples, and a function that collates lists of samples. Returns
# the batch to use in place of the loader's own, if any.
OnBatch = Callable[[Source, int, bytes | None, Callable[[list[Any]], Any]], Any]


@dataclass
class LoaderFacts:
    batches: int | None  # in an epoch
    samples: int | None  # in its data set
    shuffles_all: bool  # of those, with no regard for other ranks
    are_samples: bool  # and not whole batches, which the data set gives
    epochs: list[int] = field(default_factory=list)  # that a DistributedSampler shuffled for, in each pass
    first_indices: list[int] | None = None  # of the first batch's samples in the data set

    @staticmethod
    def of(iterator: Any) -> "LoaderFacts":
        sampler = iterator._index_sampler
        shuffles_all = type(sampler) is BatchSampler and type(sampler.sampler) is RandomSampler
        is_indexed = not isinstance(iterator._dataset, IterableDataset)
        batches, samples = (_length(each) if is_indexed else None for each in (sampler, iterator._dataset))
        return LoaderFacts(batches, samples, shuffles_all, iterator._auto_collation)

    def add_pass(self, iterator: Any) -> None:
        sampler = getattr(iterator._index_sampler, "sampler", None)
        if type(sampler) is DistributedSampler and sampler.shuffle:
            self.epochs.append(sampler.epoch + sampler.seed)


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:
        return None


class _Collated(NamedTuple):
    """Passes through a worker's queue, and the pinning of memory, as any batch does."""

    batch: Any
    samples: bytes | None


class _Collate:
    def __init__(self, collate: Callable[[Any], Any], is_reference: bool, source: Source) -> None:
        self.collate, self._is_reference, self.source = collate, is_reference, source

    def __call__(self, samples: Any) -> _Collated:
        packed = _pack(samples)  # first, since a collator may change them
        Loaders.fetching = self._is_reference
        try:
            return _Collated(self.collate(samples), packed)
        finally:
            Loaders.fetching = get_worker_info() is None


class Loaders:
    fetching = False  # a loader draws its order or reads samples, which a reference is given as they come out

    def __init__(self, on_batch: OnBatch, is_reference: bool) -> None:
        self._on_batch, self._is_reference = on_batch, is_reference
        self._datasets: dict[tuple[str, ...], list[Any]] = {}
        self.facts: dict[Source, LoaderFacts] = {}
        self.counts: Counter[Source] = Counter()
        Patches().wrap(_BaseDataLoaderIter, "__next__", self._next, traceable=True)
        Patches().wrap(_BaseDataLoaderIter, "_next_index", self._next_index, traceable=True)
        for adapter in active(ReplaySupport):
            for kind, join in adapter.loaders().items():
                Patches().wrap(kind, "__iter__", partial(self._iterate, join), traceable=True)

    def add(self, iterator: Any) -> None:
        """Called before the iterator has given its collator to a fetcher or to workers."""
        source = self._source_of(iterator._dataset)
        iterator._collate_fn = _Collate(iterator._collate_fn, self._is_reference, source)
        self.facts.setdefault(source, LoaderFacts.of(iterator)).add_pass(iterator)

    def samples_at(self, source: Source, indices: list[int]) -> bytes | None:
        dataset = self._datasets[source[0]][source[1]]
        return _pack(
            _DatasetKind.create_fetcher(_DatasetKind.Map, dataset, True, lambda each: each, False).fetch(indices)
        )

    def _source_of(self, dataset: Any) -> Source:
        lines = user_lines()
        known = self._datasets.setdefault(lines, [])
        if not any(dataset is each for each in known):
            known.append(dataset)
        return lines, [id(each) for each in known].index(id(dataset))

    def _iterate(self, join: Callable[[list[Any]], Any], original: Callable[[Any], Any], loader: Any) -> Iterator[Any]:
        """A framework's own loader. Each of its batches counts as one sample."""
        source = self._source_of(loader)
        self.facts.setdefault(source, LoaderFacts(None, None, shuffles_all=False, are_samples=False))

        def collate(parts: list[Any]) -> Any:
            return join(_joined(parts, are_samples=True))

        return (self._given(source, _Collated(batch, _pack([batch])), collate) for batch in original(loader))

    def _given(self, source: Source, own: _Collated, collate: Callable[[list[Any]], Any]) -> Any:
        self.counts[source] += 1
        fed = self._on_batch(source, self.counts[source] - 1, own.samples, collate)
        return own.batch if fed is None else fed

    def _next_index(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        indices = original(iterator)
        facts = self.facts.get(getattr(iterator._collate_fn, "source", ((), -1)))
        if facts and facts.first_indices is None:
            is_plain = isinstance(indices, list) and all(isinstance(index, Integral) for index in indices)
            facts.first_indices = [int(index) for index in indices] if is_plain else []
        return indices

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

        def collate(parts: list[Any]) -> Any:
            return iterator._collate_fn.collate(_joined(parts, iterator._auto_collation))

        return self._given(iterator._collate_fn.source, own, collate)


def _pack(samples: Any) -> bytes | None:
    """None for samples that cannot be pickled. A view would take its whole dataset along."""
    packed = io.BytesIO()
    try:
        torch.save(tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), samples), packed)
    except Exception:
        return None
    return packed.getvalue()


def unpack(packed: bytes) -> Any:
    """Samples that lay on any rank's GPU come to this process's."""

    def restore(storage: Any, device: str) -> Any:
        return torch.serialization.default_restore_location(storage, device.partition(":")[0])

    return torch.load(io.BytesIO(packed), restore, weights_only=False)


def _joined(parts: list[Any], are_samples: bool) -> Any:
    """Lists of samples follow each other. A dataset may also give whole batches, whose tensors are joined."""
    if len(parts) == 1:
        return parts[0]
    if are_samples and isinstance(parts[0], list):
        return [sample for part in parts for sample in part]
    return torch.utils._pytree.tree_map(
        lambda *each: torch.cat(each) if isinstance(each[0], Tensor) and each[0].ndim else each[0], *parts
    )
