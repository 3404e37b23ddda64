"""Finds each row of a reference's forward pass among the candidate's, by its content."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..model.tensors import local_of
from ..recording.rows import count_rows, is_count
from .passes import JoinedPass


def rowed_names(inputs: dict[str, Tensor]) -> list[str]:
    """Of the inputs that have one row for each example."""
    rows = count_rows(inputs, 0)
    plain = {name: local_of(values) for name, values in inputs.items() if values.ndim and not values.is_nested}
    return [name for name, values in plain.items() if len(values) == rows and not is_count(name)]


def with_rows(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: local_of(inputs[name]).to("cpu", copy=True) for name in rowed_names(inputs)}


@dataclass(frozen=True, eq=False)
class Origin:
    """A row of the candidate."""

    joined: JoinedPass
    row: int


@dataclass(frozen=True)
class Match:
    origin: Origin
    left: bool  # the reference's further padding is in front
    is_shorter: bool = False  # the reference's row has less padding


def overlap(values: Tensor, shape: torch.Size, left: bool) -> Tensor:
    """The corner of `values` that a less padded tensor of this shape covers."""
    sizes = zip(values.shape, shape, strict=True)
    return values[tuple(slice(size - own, size) if left else slice(own) for size, own in sizes)]


def match_rows(inputs: dict[str, Tensor], unused: list[Origin]) -> list[Match] | None:
    """Takes the origins from `unused`. None, and it takes none, unless every row has one."""
    matches, left_over = [], list(unused)
    for row in range(len(next(iter(inputs.values()), ()))):
        own = {name: values[row] for name, values in inputs.items()}
        found = (Match(origin, left) for origin in left_over for left in (False, True) if _same(own, origin, left))
        if (match := next(found, None)) is None:
            return None
        left_over.remove(match.origin)
        matches.append(replace(match, is_shorter=not match.left and _lacks_only_padding(own, match.origin)))
    unused[:] = left_over
    return matches or None


def _same(own: dict[str, Tensor], origin: Origin, left: bool) -> bool:
    theirs = origin.joined.inputs
    pairs = [(values, theirs[name][origin.row]) for name, values in own.items() if name in theirs]
    may_be_shorter = not left and _lacks_only_padding(own, origin)
    for mine, other in pairs:
        if may_be_shorter and mine.ndim == other.ndim == 1:
            other = other[: len(mine)]
        if mine.ndim != other.ndim or any(size < needed for size, needed in zip(mine.shape, other.shape, strict=True)):
            return False
        mine = overlap(mine, other.shape, left)
        if mine.is_floating_point() and other.is_floating_point():
            # An operator may round otherwise in a larger batch.
            rounding = 8 * max(torch.finfo(mine.dtype).eps, torch.finfo(other.dtype).eps)
            size = float(other.nan_to_num(0, 0, 0).abs().max()) if other.numel() else 0
            if not torch.allclose(mine.double(), other.double(), 0, rounding * size):
                return False
        elif not torch.equal(mine, other.to(mine.dtype)):
            return False
    return bool(pairs)


def _lacks_only_padding(own: dict[str, Tensor], origin: Origin) -> bool:
    """As in a smaller batch than the candidate's. Only a mask keeps the candidate's padding out of its outputs."""
    theirs = origin.joined.inputs
    masks = (name for name in own.keys() & theirs.keys() if name.endswith("attention_mask") and own[name].ndim == 1)
    tails = (theirs[name][origin.row, len(own[name]) :] for name in masks if theirs[name].ndim == 2)
    return any(len(tail) and not tail.any() for tail in tails)


def gains_terms(inputs: dict[str, Tensor], matches: list[Match]) -> bool:
    """Whether padding in front gives a position to a row's first label, which a loss that shifts them then counts."""
    for name in (name for name, values in inputs.items() if name.endswith("labels") and values.ndim == 2):
        for match in matches:
            theirs = match.origin.joined.inputs.get(name)
            if match.left and theirs is not None and theirs[match.origin.row, 0] >= 0:
                return True
    return False


def as_in_the_candidate(inputs: dict[str, Tensor], matches: list[Match]) -> dict[str, Tensor]:
    """The rows as the judge can pair them: bit for bit the candidate's, with any further padding at the end."""
    aligned = {name: values.clone() for name, values in inputs.items()}
    for row, match in enumerate(matches):
        for name in aligned.keys() & match.origin.joined.inputs.keys():
            own, other = aligned[name][row], match.origin.joined.inputs[name][match.origin.row]
            other = other[: len(own)] if own.ndim == 1 else other
            if match.left and own.ndim:
                own.copy_(
                    own.roll(
                        [needed - size for size, needed in zip(own.shape, other.shape, strict=True)],
                        list(range(own.ndim)),
                    )
                )
            overlap(own, other.shape, False).copy_(other)
    return aligned


def as_numbered(inputs: dict[str, Tensor], numbers: list[int]) -> dict[str, Tensor]:
    """Each position where the candidate's capture has it."""
    order = torch.tensor(numbers, device="cpu").argsort()
    placed = {name: values.clone() for name, values in inputs.items()}
    for values in placed.values():
        if values.ndim > 1 and values.shape[1] >= len(order):
            values[:, : len(order)] = values[:, order]
    return placed


def positions_of(inputs: dict[str, Tensor], matches: list[Match]) -> list[range] | None:
    """The positions that each row has in the candidate too."""
    theirs = matches[0].origin.joined.inputs
    name = next((name for name, values in inputs.items() if values.ndim == 2 and not values.is_floating_point()), None)
    if name not in theirs:
        return None
    length = inputs[name].shape[1]
    lengths = [min(length, match.origin.joined.inputs[name].shape[1]) for match in matches]
    return [
        range(length - own, length) if match.left else range(own) for match, own in zip(matches, lengths, strict=True)
    ]
