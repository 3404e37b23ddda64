"""Audits the data of a job that replays a baseline. It is given the baseline's, which could hide a change."""

import json
from collections.abc import Iterator
from hashlib import blake2b

import torch

from ..model import peers
from ..pins.batches import RestoreBatches
from ..pins.loaders import Source
from ..pins.pin import Pin
from ..recording.audit import Audit
from .samples import AuditSamples, digests_of

_RECORD_AGAIN = "if that is meant to change, record the baseline again"
_PATIENCE = 30  # seconds, for another rank's word


class AuditLaterData(Pin):
    def __init__(self, batches: RestoreBatches) -> None:
        super().__init__(batches.run)
        self._batches = batches

    def finish(self) -> None:
        batches, mesh = self._batches, self.run.session.mesh
        if batches.regrouping and (stretch := batches.regrouping.stretch) != 1:
            text = f"a step has {1 / stretch} times as many rows as the baseline's"
            self.run.audits.append(Audit("batches", text, "data_mismatch", self.run.start, help=_RECORD_AGAIN))
        sources = {own: batches.job_source(own) for own in batches.loaders.facts}
        fed = [(own, theirs) for own, theirs in sources.items() if batches.first_rank.feeds_the_steps(theirs)]
        for own, theirs in [pair for pair in fed if pair[1] in batches.first_rank.loaders][:1]:
            self.run.audits += self._audit_ranks(own, theirs)
            if mesh.rank == 0 and AuditSamples(batches).has_other_samples():
                self.run.audits += self._audit_data_set(own, theirs)

    def _audit_data_set(self, own: Source, source: Source) -> Iterator[Audit]:
        """Another order is no change. Other samples at the same indices are one, unless they are random."""
        batches, at = self._batches, next(iter(own[0]), "")
        facts, theirs = batches.loaders.facts[own], batches.first_rank.loaders[source]
        stored = batches.first_rank.batches.get((source, 0))
        if stored and theirs.first_indices and facts.samples == theirs.samples:
            first, second = (
                digests_of([batches.loaders.samples_at(own, theirs.first_indices)], facts) for _ in range(2)
            )
            if first and first == digests_of([stored], theirs):
                return
            if first and first == second:
                text = (
                    f"the data set gives other samples than the baseline's did, as at index {theirs.first_indices[0]}"
                )
                advice = f"look at the data and its transforms; {_RECORD_AGAIN}"
                yield Audit("batches", text, "data_mismatch", self.run.start, at, advice)
                return
        text = "the job's own samples are not the baseline's, and nothing shows whether only their order differs"
        yield Audit("batches", text, at=at, help="--own batches makes that a finding")

    def _audit_ranks(self, own: Source, source: Source) -> Iterator[Audit]:
        """The second data rank holds its first batch and its seed against the first's."""
        batches, session = self._batches, self.run.session
        mesh, run = session.mesh, session.destination.run
        if mesh.size("data") == 1 or len(batches.ranks) == 1 or mesh.index("data") > 1:
            return
        samples = digests_of(batches.own_samples.get(source, [])[:1], batches.loaders.facts[own])
        mine = [blake2b(b"".join(samples)).hexdigest() if samples else None, batches.own_seed]
        if mesh.rank == 0:
            peers.post(run, "own data", json.dumps(mine))
        if mesh.index("data") == 0 or (first := peers.read(run, "own data", 0, _PATIENCE)) is None:
            return
        has_same_samples, has_same_seed = (
            a is not None and a == b for a, b in zip(mine, json.loads(first), strict=True)
        )
        a, b = batches.leaders[:2]
        if has_same_samples and a.batches.get((source, 0)) != b.batches.get((source, 0)):
            text = "the data ranks read the same samples, and the baseline's did not"
            yield Audit("batches", text, "data_mismatch", self.run.start, next(iter(own[0]), ""))
        apart = [draw for draw, twin in a.draws_beside(b) if _seed_of(draw.state) != _seed_of(twin.state)]
        if has_same_seed and apart:
            noise = [draw for draw in apart if draw.operator.startswith("normal")]
            text = "the data ranks have one seed for their random numbers, and the baseline's each had their own"
            yield Audit("rng", text, "shared_randomness" if noise else "", self.run.start, (noise or apart)[0].at)


def _seed_of(state: torch.Tensor) -> list[int]:
    """A generator's state begins with it, on a CPU and on a GPU."""
    return state[:8].tolist()
