"""What the routers of a run chose, and which token of another run each choice belongs to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor


@dataclass(frozen=True)
class Choice:
    """One top-k over the last dimension."""

    experts: int
    table: Tensor  # [tokens, 2k] in fp32: the chosen experts, and then their scores


@dataclass(frozen=True)
class Share:
    """One rank's part of a forward pass, over all stages."""

    choices: Sequence[Choice]
    length: int | None  # the positions of a row that the model was given
    positions: tuple[int, ...] | None = None  # which those are, if not all


@dataclass(frozen=True, eq=False)
class Pass:
    rows: int
    shares: Sequence[Share]  # of the ranks that share its rows


@dataclass(frozen=True)
class Source:
    """The row of a pass that one of this run's rows is."""

    origin: Pass
    row: int
    left: bool = False  # this run's further padding is in front


class _Order(Enum):
    """How a model flattens its tokens."""

    ROWS = auto()
    POSITIONS = auto()
    LAYERS = auto()  # and within each, rows


def alignments(sources: Sequence[Source], number: int, tokens: int, length: int | None) -> Iterator[Tensor]:
    """The other run's table with this number, in the order of this run's tokens, under each reading that fits.

    Tokens that the other run lacks, as padding, have NaN.
    """
    origins = {source.origin for source in sources}
    shares = [share for origin in origins for share in origin.shares]
    if any(number >= len(share.choices) for share in shares):
        return
    for order in _Order:
        own = _grid(torch.arange(tokens, device="cpu")[:, None], len(sources), length, order)
        for is_cut in (False, True):
            wholes = {origin: _whole(origin, number, order, is_cut) for origin in origins}
            if own is not None and (table := _gathered(own, sources, wholes)) is not None:
                yield table


def _gathered(own: Tensor, sources: Sequence[Source], wholes: dict[Pass, Tensor | None]) -> Tensor | None:
    table = None
    for row, source in enumerate(sources):
        whole = wholes[source.origin]
        if whole is None or len(whole) != len(own) or whole.shape[2] > own.shape[2]:
            return None
        if table is None:
            table = whole.new_full((own.numel(), whole.shape[3]), torch.nan)
        start = own.shape[2] - whole.shape[2] if source.left else 0
        table[own[:, row, start : start + whole.shape[2], 0]] = whole[:, source.row]
    return table


def _grid(table: Tensor, rows: int, length: int | None, order: _Order) -> Tensor | None:
    """As [layers, rows, positions, columns]."""
    if not rows or not len(table) or len(table) % rows:
        return None
    if order is _Order.ROWS:
        return table.view(1, rows, -1, table.shape[1])
    if order is _Order.POSITIONS:
        return table.view(1, -1, rows, table.shape[1]).transpose(1, 2)
    if not length or len(table) % (rows * length) or len(table) == rows * length:
        return None
    return table.view(-1, rows, length, table.shape[1])


def _whole(origin: Pass, number: int, order: _Order, is_cut: bool) -> Tensor | None:
    """With `is_cut`, the ranks that were given the same positions each route a part of them."""
    groups: dict[tuple[int, ...] | None, list[Tensor]] = {}
    for share in origin.shares:
        grid = _grid(share.choices[number].table, origin.rows, share.length, order)
        if grid is None:
            return None
        groups.setdefault(share.positions, []).append(grid)
    if is_cut and len(groups) == len(origin.shares):
        return None
    parts = [grid for grids in groups.values() for grid in (grids if is_cut else grids[:1])]
    if len({len(part) for part in parts}) > 1:
        return None
    whole, positions = torch.cat(parts, 2), [position for held in groups for position in held or ()]
    if not positions:
        return whole
    return whole[:, :, torch.tensor(positions, device="cpu").argsort()] if len(positions) == whole.shape[2] else None
