"""Audits the weights and buffers with which the job began. Two draws from one distribution are no fault."""

import math
from functools import cached_property

from torch import Tensor

from ..capture.reader import RankFile
from ..model.modules import batch_norms
from ..model.tensors import Part
from ..pins.pin import Pin, PinnedRun
from ..recording.audit import Audit

_SAMPLES = 1 << 16
_LEAST_FOR_SPREAD = 64  # elements
_DEVIATIONS, _LEAST_RATIO = 8, 1.15  # by which two root mean squares must both differ
_ROUNDING = 2**-7  # of a constant, in the narrowest type that holds weights
_OTHER_ORDER = 1e4  # between the sizes of two small tensors
_MOST_SHARDS = 8  # that are held against the first


class AuditWeights(Pin):
    def __init__(self, run: PinnedRun, is_same_script: bool, is_same_model: bool, is_job: bool) -> None:
        """Another implementation of the model initialises it in its own way. `is_job` is for a baseline's replay."""
        super().__init__(run)
        self._is_same_script, self._is_same_model = is_same_script, is_same_model
        self._is_job = is_job
        self.differing: set[str] = set()
        self._copied: list[str] = []
        self._unlike: dict[str, str] = {}  # how, by key

    @cached_property
    def _statistics(self) -> set[str]:
        return {f"buffer/{name}" for name in batch_norms(self.run.session.modules)}

    def compare(self, key: str, own: Part, theirs: Tensor, files: list[RankFile]) -> None:
        """Before values of the job's take the place of others."""
        if self.run.index != self.run.start or key in self.differing:
            return
        self.differing.add(key)
        if self.run.index > 0 or not own.layout.is_whole or key.rpartition(".")[0] in self._statistics:
            return
        if not self._is_job and own.layout.flat is None and _has_copied_shards(key, own.values, files):
            self._copied.append(key)
        elif how := _how_unlike(*map(_sample, (theirs, own.values) if self._is_job else (own.values, theirs))):
            self._unlike[key] = how

    def finish(self) -> None:
        audits, parameters = self.run.audits, self.run.session.parameters
        if self._copied:
            text = f"the shards of {_counted(self._copied)} begin as copies of each other, unlike one process's"
            advice = "initialise each weight as a whole, or give each rank's shard a seed of its own"
            audits.append(Audit("weights", text, "initial_state", help=advice, keys=self._copied))
        if self._unlike:
            keys = list(self._unlike)
            text = (
                f"the initial values of {_counted(keys)} are unlike the reference's: {keys[0]} {self._unlike[keys[0]]}"
            )
            advice = "initialise all that to_empty() leaves empty, and take a fan-in from the whole weight's shape"
            # Another script may well leave it to the pin to load the job's checkpoint.
            is_fault = self._is_same_model and (self._is_same_script or 4 * len(keys) < len(parameters))
            audits.append(Audit("weights", text, "initial_state" if is_fault else "", help=advice, keys=keys))
        elif self._is_job and any(key.startswith("param/") for key in self.differing):
            text = "the job's own initial weights are not the baseline's, as with another seed"
            audits.append(Audit("weights", text, help="--own weights makes that a finding"))
        sizes = [(math.prod(p.value().layout.shape), p.tensor.requires_grad) for p in parameters]
        frozen = sum(size for size, is_trained in sizes if not is_trained) / max(1, sum(size for size, _ in sizes))
        if frozen > 0.5:
            text = f"{frozen:.0%} of the weights are frozen in the recorded steps"
            how = (
                "keep a baseline of those steps with `record --start`"
                if self._is_job
                else "check those steps with --start"
            )
            audits.append(Audit("weights", text, help=f"if they are trained later, {how}"))


def _counted(keys: list[str]) -> str:
    return f"{len(keys)} tensor{'s' * (len(keys) > 1)}"


def _sample(values: Tensor) -> Tensor:
    return values.reshape(-1)[:: values.numel() // _SAMPLES | 1].cpu().double()


def _has_copied_shards(key: str, own: Tensor, files: list[RankFile]) -> bool:
    """Not where one process has the same copies, as in experts that begin as one MLP."""
    places = {
        (tuple(entry.get("offset") or [0] * own.ndim), entry.get("flat_offset")): (file, entry)
        for file in files
        for entry in file.entries.get(key, ())
        if "extent" not in entry
    }
    blocks = [
        (place, file.load(entry)) for place, (file, entry) in list(places.items())[: _MOST_SHARDS * (len(places) > 1)]
    ]

    def own_values(offset: tuple[int, ...], flat: int | None, block: Tensor) -> Tensor:
        if flat is not None:
            return own.reshape(-1)[flat : flat + block.numel()]
        return own[tuple(slice(start, start + size) for start, size in zip(offset, block.shape, strict=True))]

    for place, block in blocks[1:]:
        is_copy = block.equal(blocks[0][1]) and len(_sample(block).unique()) >= 8
        if is_copy and not own_values(*place, block).equal(own_values(*blocks[0][0], block)):
            return True
    return False


def _how_unlike(own: Tensor, theirs: Tensor) -> str:
    """Empty if the two may be draws from one distribution. A single number may be anything."""
    if len(own) < 2 or not own.isfinite().all():
        return ""
    if own.min() == own.max():
        furthest = theirs[(theirs - own).abs().argmax()]
        is_near = abs(furthest - own[0]) <= _ROUNDING * abs(own[0])
        return "" if is_near else f"holds {float(furthest):.3g}, where the reference has {float(own[0]):.3g} throughout"
    squares = [values.square() for values in (own, theirs)]
    mine, job = (math.sqrt(each.mean()) for each in squares)
    ratio = max(mine, job) / min(mine, job) if min(mine, job) > 0 else math.inf
    chance = _DEVIATIONS * math.hypot(*(float(each.std()) for each in squares)) / math.sqrt(len(own))
    is_clear = len(own) >= _LEAST_FOR_SPREAD and abs(mine * mine - job * job) > chance and ratio > _LEAST_RATIO
    if is_clear or not ratio < _OTHER_ORDER:
        return f"has a root mean square of {job:.3g}, and {mine:.3g} in the reference"
    return ""
