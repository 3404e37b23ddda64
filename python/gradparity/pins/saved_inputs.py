"""What one rank of the candidate leaves for the reference, beside its weights."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..model.mesh import Axis
from ..recording.context import Cut
from ..routing.choices import Choice
from .draws import Draw
from .generators import Generators
from .loaders import LoaderFacts, Source

Site = tuple[str, int]  # a file and a line
STEPS_AHEAD = 3  # by which a loop may fetch and draw before it uses them


@dataclass
class Forward:
    inputs: dict[str, Tensor]  # those that have rows
    draws: list[Draw] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    stage: int = 0
    number: int = 0  # among that stage's
    length: int | None = None
    cut: Cut | None = None
    is_part: bool = False  # the other ranks of its tensor axis had other rows

    @property
    def rows(self) -> int:
        return len(next(iter(self.inputs.values()), ()))


@dataclass(frozen=True)
class Ticks:
    """What a scheduler has done since the update before."""

    rates: tuple[float, ...]
    count: int
    at: str
    lengths: frozenset[int]  # the whole numbers among its settings


@dataclass
class SavedInputs:
    data_place: tuple[int, ...] = ()
    place: tuple[int, int] = (0, 0)  # among the ranks of a stage that share its rows: by positions, and within those
    batches: dict[tuple[Source, int], bytes | None] = field(default_factory=dict)
    draws: dict[tuple[Site, int], Draw] = field(default_factory=dict)  # outside the forward passes
    forwards: dict[int, list[Forward]] = field(default_factory=dict)  # by step
    batch_norms: list[str] = field(default_factory=list)
    caveats: dict[str, str] = field(default_factory=dict)  # as PinnedRun has them
    pools: bool = False  # every output's positions

    rank: int = 0
    is_sketched: bool = False  # the capture has no whole weights
    threads: int = 1  # on which the bits of a CPU's matrix products may depend
    generators: dict[tuple[Source, int] | None, Generators] = field(default_factory=dict)  # after a batch, and at first
    counts: dict[int, dict[Any, int]] = field(default_factory=dict)  # by step: each source's batches or draws so far
    microbatches: dict[int, int] = field(default_factory=dict)  # how many were saved, by step
    tokens: dict[int, list[int]] = field(default_factory=dict)  # of each of those, where they were counted
    obstacles: dict[int, str] = field(default_factory=dict)  # why they cannot be computed one by one, by step
    model_reads_other_rows: bool = False  # or may
    is_cut: bool = False  # a tensor axis cuts the model, or the ranks hold different experts
    companions: dict[tuple[str, int], bytes] = field(default_factory=dict)  # digests of whole ones, by name and step
    kinds: list[str] = field(default_factory=list)  # of the modules
    graph: str = ""  # a digest of the model's operators, where the two runs may be of different commands
    spare_step: int | None = None  # one that was recorded only to be compared as one joined batch
    axes: list[Axis] = field(default_factory=list)
    loaders: dict[Source, LoaderFacts] = field(default_factory=dict)
    schedule: dict[int, Ticks] = field(default_factory=dict)  # by step
    changed_copies: dict[int, Counter[str]] = field(default_factory=dict)  # in each step, by their structure
    copies: Counter[str] = field(default_factory=Counter)  # that it holds

    def feeds_the_steps(self, source: Source) -> bool:
        """And not an evaluation before them."""
        counts = [each.get(source, 0) for each in self.counts.values()]
        return len(counts) == 1 or len(set(counts)) > 1

    def batches_of(self, source: Source) -> list[bytes | None]:
        return [packed for (own, _), packed in self.batches.items() if own == source]

    def draws_beside(self, other: "SavedInputs", sites: Container[Site] | None = None) -> list[tuple[Draw, Draw]]:
        """Each with the other rank's in its place: those in the forward passes, then those at `sites`, or at any."""
        pairs: list[tuple[Draw, Draw]] = []
        for step, forwards in self.forwards.items():
            for own, theirs in zip(forwards, other.forwards.get(step, ()), strict=False):
                pairs += zip(own.draws, theirs.draws, strict=False)
        keys = (key for key in self.draws if key in other.draws and (sites is None or key[0] in sites))
        return pairs + [(self.draws[key], other.draws[key]) for key in keys]

    def write(self, folder: Path) -> None:
        torch.save(self, folder / f"{self.rank}.inputs")


def read_saved_inputs(folder: Path) -> list[SavedInputs]:
    """By rank."""
    paths = sorted(folder.glob("*.inputs"), key=lambda path: int(path.stem))
    return [torch.load(path, weights_only=False) for path in paths]


def by_data_rank(ranks: list[SavedInputs]) -> list[list[SavedInputs]]:
    """For each data rank, the saved inputs of the ranks that share its rows. A pipeline's stages make one together."""
    places: dict[tuple[int, ...], dict[tuple[int, int], list[SavedInputs]]] = {}
    for saved in ranks:
        places.setdefault(saved.data_place, {}).setdefault(saved.place, []).append(saved)
    return [[_over_stages(stages) for _, stages in sorted(own.items())] for _, own in sorted(places.items())]


def _over_stages(saved_ranks: list[SavedInputs]) -> SavedInputs:
    whole = replace(saved_ranks[0], forwards={}, batch_norms=[])
    for saved in saved_ranks:
        whole.batches = saved.batches | whole.batches
        whole.draws = saved.draws | whole.draws
        whole.batch_norms += saved.batch_norms
        whole.caveats |= saved.caveats
    for step in saved_ranks[0].forwards:
        passes: dict[int, Forward] = {}
        for own in sorted(
            (own for saved in saved_ranks for own in saved.forwards.get(step, ())), key=lambda own: own.stage
        ):
            first = passes.setdefault(own.number, own)
            if first is not own:
                first.draws, first.choices = first.draws + own.draws, first.choices + own.choices
        whole.forwards[step] = list(passes.values())
    return whole
