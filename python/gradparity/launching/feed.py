"""What one rank of the candidate leaves for the reference, beside its weights."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from .draws import Draw
from .loaders import Source

Site = tuple[str, int]


@dataclass
class Forward:
    inputs: dict[str, Tensor]  # those that have rows
    draws: list[Draw] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return len(next(iter(self.inputs.values()), ()))


@dataclass
class Feed:
    data_place: tuple[int, ...] = ()
    batches: dict[tuple[Source, int], bytes | None] = field(default_factory=dict)
    draws: dict[tuple[Site, int], Draw] = field(default_factory=dict)  # outside the forward passes
    forwards: dict[int, list[Forward]] = field(default_factory=dict)  # by step
    batch_norms: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # what the reference cannot be given

    def write(self, folder: Path, rank: int) -> None:
        torch.save(self, folder / f"{rank}.feed")


def read_feeds(folder: Path) -> list[list[Feed]]:
    """For each data rank, the feeds of the ranks that share its rows."""
    places: dict[tuple[int, ...], list[Feed]] = {}
    for path in sorted(folder.glob("*.feed"), key=lambda path: int(path.stem)):
        feed = torch.load(path, weights_only=False)
        places.setdefault(feed.data_place, []).append(feed)
    return [feeds for _, feeds in sorted(places.items())]
