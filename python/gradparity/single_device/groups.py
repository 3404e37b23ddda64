"""The job's microbatches, in the groups that the script's own microbatches stand for."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from ..pins.microbatches import Microbatch, read_microbatch
from ..pins.saved_inputs import Forward, SavedInputs
from .weighing import Member, counts_in


@dataclass
class Piece:
    """One microbatch of one data rank."""

    data_rank: int
    number: int
    step: int
    saved: Microbatch
    ranks: list[SavedInputs]  # that share it

    def forwards(self, call: int) -> list[Forward]:
        return [rank.forwards[self.step][self.saved.calls[call].number] for rank in self.ranks]

    @property
    def tokens(self) -> int | None:
        counted = self.ranks[0].tokens.get(self.step)
        return counted[self.number] if counted else None

    @cached_property
    def member(self) -> Member:
        tensors: dict[Hashable, Tensor] = {key: copy.values for key, copy in self.saved.loss_inputs.items()}
        for number, call in enumerate(self.saved.calls):
            tensors |= {(number, place): copy.values for place, copy in enumerate(call.arguments.tensors)}
        return Member(self.data_rank, self.saved.root.terms, counts_in(tensors))


def pieces_of(ranks: list[list[SavedInputs]], folder: Path, step: int) -> list[Piece]:
    """By microbatch, and within each by rank."""
    pieces = [
        Piece(data_rank, number, step, read_microbatch(folder, step, own[0].rank, number), own)
        for data_rank, own in enumerate(ranks)
        for number in range(own[0].microbatches.get(step, 0))
    ]
    return sorted(pieces, key=lambda piece: piece.number)


def grouped(pieces: list[Piece], size: int, data_ranks: int) -> list[list[Piece]]:
    """With one group for each of the first rank's microbatches, any that only other ranks have go into the last."""
    if size != data_ranks:
        return [pieces[start : start + size] for start in range(0, len(pieces), size)]
    groups: list[list[Piece]] = []
    for piece in pieces:
        if piece.data_rank == 0:
            groups.append([])
        groups[-1].append(piece)
    return groups
