"""Joins the random values that the candidate's ranks drew into those of one larger batch. None if they do not fit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .draws import Draw
from .passes import JoinedPass
from .regrouping import Share
from .rows import Match, overlap

Shape = Sequence[int]


def by_rows(own: Draw, device: torch.device, matches: list[Match], number: int, guesses: bool) -> Tensor | None:
    """For the draw with this number in a forward pass, whose rows have these origins.

    A row's several entries may follow each other, as heads do, or lie apart, as views do. `guesses` takes the former.
    """
    passes = list(dict.fromkeys(match.origin.joined for match in matches))
    forwards = [forward for whole in passes for group in whole.groups for forward in group]
    if any(number >= len(forward.draws) or forward.draws[number].operator != own.operator for forward in forwards):
        return None
    parts = {
        whole: [[forward.draws[number].again(device) for forward in group] for group in whole.groups]
        for whole in passes
    }
    some = parts[passes[0]][0][0]
    dim = _row_dim(own.shape, len(matches), some.shape, passes[0].rows)
    if dim is None:
        return _if_common([group[0] for each in parts.values() for group in each], own.shape)
    wholes = {whole: _over_ranks(whole, each, own.shape, dim) for whole, each in parts.items()}
    joined, each = some.new_zeros(own.shape), own.shape[dim] // len(matches)
    if each > 1 and len(passes) > 1 and not guesses:
        return None
    for row, match in enumerate(matches):
        values = wholes[match.origin.joined]
        if values is None or values.ndim != joined.ndim or values.shape[dim] != each * match.origin.joined.rows:
            return None
        place, values = joined.narrow(dim, row * each, each), values.narrow(dim, match.origin.row * each, each)
        if not _put(place, values[tuple(map(slice, place.shape))] if match.is_shorter else values, match.left):
            return None
    return joined


def by_ranks(own: Draw, device: torch.device, draws: list[Draw], widen: bool) -> Tensor | None:
    """For a draw outside the model, with one of `draws` for each data rank. `widen` allows more rows than it has."""
    if any(draw.operator != own.operator or len(draw.shape) != len(own.shape) for draw in draws):
        return None
    parts = [draw.again(device) for draw in draws]
    if all(part.shape == own.shape for part in parts):
        return torch.cat(parts) if widen else _if_common(parts, own.shape)
    dim = next((dim for dim, size in enumerate(own.shape) if sum(part.shape[dim] for part in parts) == size), None)
    if dim is None or own.operator.startswith("randperm"):  # which would mix each rank's rows among themselves
        return None
    joined = parts[0].new_zeros(own.shape)
    places = joined.split([part.shape[dim] for part in parts], dim)
    return joined if all(_put(place, part, False) for place, part in zip(places, parts, strict=True)) else None


def by_shares(own: Draw, device: torch.device, dealt: list[tuple[Draw, Share]]) -> Tensor | None:
    """For a draw outside the model, from some rows of each of the job's."""
    if [(draw.shape, share) for draw, share in dealt] == [(own.shape, Share())]:
        return dealt[0][0].again(device)
    if not dealt or not own.shape or own.operator.startswith("randperm"):
        return None
    joined = torch.cat([draw.again(device)[share.of(draw.shape[0])] for draw, share in dealt])
    return joined if joined.shape == own.shape else None


def _row_dim(shape: Shape, rows: int, part: Shape, part_rows: int) -> int | None:
    """A dimension may have several entries for each row, but one with one each is likelier."""
    dims = [
        dim
        for dim, size in enumerate(part[: len(shape)])
        if size * rows == shape[dim] * part_rows and size % part_rows == 0
    ]
    return min(dims, key=lambda dim: part[dim] != part_rows, default=None)


def _over_ranks(whole: JoinedPass, groups: list[list[Tensor]], shape: Shape, row_dim: int) -> Tensor | None:
    lengths = {size for values in whole.groups[0][0].inputs.values() for size in values.shape[1:]}
    if not whole.cuts:
        return _over_tensor_ranks(groups[0], shape, row_dim, lengths)
    # Of attention's weights, the keys' positions are in an order that only the model knows.
    length, count = whole.cuts[0].length, len(whole.cuts)
    dims = [dim for dim, size in enumerate(shape) if dim != row_dim and size == length * count]
    if len(dims) != 1:
        return None
    local = [length if dim == dims[0] else size for dim, size in enumerate(shape)]
    parts = [_over_tensor_ranks(group, local, row_dim, lengths) for group in groups]
    return whole.in_order(parts, dims[0]) if all(part.shape[dims[0]] == length for part in parts) else None


def _over_tensor_ranks(parts: list[Tensor], shape: Shape, row_dim: int, lengths: set[int]) -> Tensor:
    """They are shards if some dimension is as many times too short, and not by padding; otherwise replicas."""
    sizes = parts[0].shape[: len(shape)]
    cut = [
        dim
        for dim, size in enumerate(sizes)
        if dim != row_dim and size * len(parts) in (shape[dim], *lengths) and size < shape[dim]
    ]
    return torch.cat(parts, min(cut, key=lambda dim: sizes[dim] in lengths)) if cut and len(parts) > 1 else parts[0]


def _if_common(parts: list[Tensor], shape: Shape) -> Tensor | None:
    return parts[0] if parts[0].shape == tuple(shape) and all(torch.equal(part, parts[0]) for part in parts) else None


def _put(place: Tensor, values: Tensor, left: bool) -> bool:
    fits = all(size >= needed for size, needed in zip(place.shape, values.shape, strict=True))
    if fits:
        overlap(place, values.shape, left).copy_(values)
    return fits
