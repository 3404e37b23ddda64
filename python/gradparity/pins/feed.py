"""What one rank of the candidate leaves for the reference, beside its weights."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ..recording.context import Cut
from ..routing.choices import Choice
from .draws import Draw
from .loaders import Source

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

    @property
    def rows(self) -> int:
        return len(next(iter(self.inputs.values()), ()))


@dataclass
class Feed:
    data_place: tuple[int, ...] = ()
    place: tuple[int, int] = (0, 0)  # among the ranks of a stage that share its rows: by positions, and within those
    batches: dict[tuple[Source, int], bytes | None] = field(default_factory=dict)
    draws: dict[tuple[Site, int], Draw] = field(default_factory=dict)  # outside the forward passes
    forwards: dict[int, list[Forward]] = field(default_factory=dict)  # by step
    batch_norms: list[str] = field(default_factory=list)
    caveats: dict[str, str] = field(default_factory=dict)  # as PinnedRun has them
    pools: bool = False  # every output's positions

    def write(self, folder: Path, rank: int) -> None:
        torch.save(self, folder / f"{rank}.feed")


def read_feeds(folder: Path) -> list[list[Feed]]:
    """For each data rank, the feeds of the ranks that share its rows. A pipeline's stages make one together."""
    places: dict[tuple[int, ...], dict[tuple[int, int], list[Feed]]] = {}
    for path in sorted(folder.glob("*.feed"), key=lambda path: int(path.stem)):
        feed = torch.load(path, weights_only=False)
        places.setdefault(feed.data_place, {}).setdefault(feed.place, []).append(feed)
    return [[_over_stages(stages) for _, stages in sorted(own.items())] for _, own in sorted(places.items())]


def _over_stages(feeds: list[Feed]) -> Feed:
    whole = Feed(feeds[0].data_place, feeds[0].place, pools=feeds[0].pools)
    for feed in feeds:
        whole.batches = feed.batches | whole.batches
        whole.draws = feed.draws | whole.draws
        whole.batch_norms += feed.batch_norms
        whole.caveats |= feed.caveats
    for step in feeds[0].forwards:
        passes: dict[int, Forward] = {}
        for own in sorted((own for feed in feeds for own in feed.forwards.get(step, ())), key=lambda own: own.stage):
            first = passes.setdefault(own.number, own)
            if first is not own:
                first.draws, first.choices = first.draws + own.draws, first.choices + own.choices
        whole.forwards[step] = list(passes.values())
    return whole
