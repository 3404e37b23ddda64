"""Audits the samples that the data ranks took, beside those that one process's loaders gave."""

import pickle
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..model import peers
from ..pins.batches import RestoreBatches
from ..pins.loaders import LoaderFacts, Source, unpack
from ..pins.pin import Pin
from ..recording.audit import Audit

_LEAST_SKIPPED, _LEAST_SHARE = 4, 0.25


class AuditSamples(Pin):
    def __init__(self, batches: RestoreBatches) -> None:
        super().__init__(batches.run)
        self._batches = batches

    def finish(self) -> None:
        batches = self._batches
        for own_source, own in batches.loaders.facts.items() if len(batches.ranks) > 1 and peers.is_alone() else ():
            source = batches.job_source(own_source)
            if batches.first_rank.feeds_the_steps(source) and all(source in each.loaders for each in batches.leaders):
                self.run.audits += self._audits_of(source, own)

    def has_other_samples(self) -> bool:
        """Whether this run's loaders gave some, for the first step, that no rank of the job has read."""
        batches = self._batches
        for own_source, own in batches.loaders.facts.items():
            source = batches.job_source(own_source)
            if batches.first_rank.feeds_the_steps(source) and source in batches.first_rank.loaders:
                packed = [each for saved in batches.leaders for each in saved.batches_of(source)]
                theirs = digests_of(packed, batches.first_rank.loaders[source])
                if theirs and not set(digests_of(batches.own_samples.get(source, [])[:1], own)) <= set(theirs):
                    return True
        return False

    def _audits_of(self, source: Source, own: LoaderFacts) -> Iterator[Audit]:
        theirs, at = self._batches.first_rank.loaders[source], next(iter(source[0]), "")
        by_rank = [digests_of(saved.batches_of(source), theirs) for saved in self._batches.leaders]
        skipped, passed = _skipped(digests_of(self._batches.own_samples.get(source, []), own), by_rank)
        if skipped >= max(_LEAST_SKIPPED, _LEAST_SHARE * passed):
            text = f"no rank reads {skipped} of one process's first {passed} samples, though all have gone past them"
            advice = "split the data by rank once: in the data set, or in the sampler, or in the trainer"
            yield Audit("batches", text, "data_mismatch", at=at, help=advice)
        if theirs.shuffles_all and theirs.samples == own.samples and by_rank[0] != by_rank[1]:
            text = "each rank shuffles the whole data set by itself, so an epoch has every sample once for each rank"
            yield Audit("batches", text, at=at, help="a DistributedSampler gives each its own")
        if len(set(theirs.epochs)) < len(theirs.epochs):
            text = "the sampler gives the same order in each epoch"
            yield Audit("batches", text, at=at, help="call its set_epoch before each")


def digests_of(batches: list[bytes | None], facts: LoaderFacts) -> list[bytes]:
    samples: list[Any] = []
    for batch in (unpack(packed) for packed in batches if packed is not None):
        samples += batch if facts.are_samples and isinstance(batch, list) else [batch]
    return [blake2b(pickle.dumps(tree_map_only(Tensor, _bytes_of, sample))).digest() for sample in samples]


def _bytes_of(tensor: Tensor) -> bytes:
    plain = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes() if plain else repr(tensor).encode()


def _skipped(own: list[bytes], by_rank: list[list[bytes]]) -> tuple[int, int]:
    """How many of one process's samples no rank has read, and of how many that all ranks have gone past.

    Nothing follows unless each rank goes through them in the same order, from its first on.
    """
    places = {sample: place for place, sample in enumerate(dict.fromkeys(own))}
    passed = len(places)
    for samples in by_rank:
        found = [places.get(sample, len(places)) for sample in dict.fromkeys(samples)]
        known = [place for place in found if place < len(places)]
        if len(known) < 2 or found != sorted(found):
            return 0, 0
        passed = min(passed, known[-1] + 1)
    read = {sample for samples in by_rank for sample in samples}
    return sum(place < passed and sample not in read for sample, place in places.items()), passed
