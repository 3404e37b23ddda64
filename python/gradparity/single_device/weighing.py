"""What each of the job's microbatches counts for on one device.

There the microbatches of a group are one batch, so all of their terms have one share of the loss. The script shows the
share that it gives to the terms of the first alone. That falls as the batch grows if it comes from a count of the rows
or tokens, and stays if the loss is a sum. No count is ever taken from the job.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..recording.loss_terms import Terms
from .passes import NotRepeatableError

_CLOSE = 1e-5  # for numbers that have been through a few operations in fp32


class Way(NamedTuple):
    """Of counting a microbatch's rows or tokens."""

    tensor: Hashable
    what: str  # "shape", "sum", "nonzero", or "labels" that are not negative
    part: int  # the dimensions of a shape, or else the positions left out at the start of a row


Counts = dict[Way, float]


@dataclass(frozen=True)
class Member:
    data_rank: int
    terms: Terms  # as the job weighed them
    counts: Counts


@dataclass(frozen=True)
class Weighing:
    weights: list[float]  # the factor on each member's gradient, as the job's own backward pass produced that
    is_certain: bool
    terms: Sequence[float] = ()  # how many each member has, or its rank in the step, where that is known
    is_sum: bool = False
    size: float | None = None  # the loss's divisor, if that is the size of a part of the batch, and may be a constant
    multiple: float | None = None  # or if it is only a multiple of the rows, and is taken to grow with them
    presumed: tuple[Way, float] | None = None  # a count that the script's own microbatches have yet to add up to


def counts_in(tensors: Mapping[Hashable, Tensor]) -> Counts:
    counts: Counts = {}
    for key, values in tensors.items():
        if values.is_nested or values.layout != torch.strided or values.is_complex():
            continue
        counts |= {Way(key, "shape", dims): math.prod(values.shape[:dims]) for dims in range(1, values.ndim + 1)}
        # A causal model has no term for a row's first label.
        for start in range(0 if values.is_floating_point() and values.ndim > 2 else min(values.ndim, 2)):
            part = values.detach()[..., start:].double()
            found = {"sum": part.sum(), "nonzero": (part != 0).sum()}
            found |= {} if values.is_floating_point() else {"labels": (part >= 0).sum()}
            counts |= {Way(key, what, start): float(count) for what, count in found.items()}
    return counts


def weigh(
    own: Terms, own_counts: Counts, group: Sequence[Member], groups: Sequence[Sequence[Member]], known: Iterable[float]
) -> Weighing:
    """`own_counts` are of the script's data before the job's took its place. `known` divisors count no data."""
    divisors = list(own.divisors)
    removed = [value for value in known if _remove(divisors, value)]
    is_mean = own.kind == "mean" and not _remove(divisors, 1 / own.mean_of)
    for value in [value for value in divisors if value < 1]:
        if _remove(divisors, 1 / value):
            _remove(divisors, value)
    divisors = [value for value in divisors if not are_close(value, 1)]
    first = group[0].counts
    grows = any(value < 1 and has([*own_counts.values(), *first.values()], 1 / value) for value in divisors)

    if is_mean and all(member.terms.kind == "mean" for member in group):
        terms = [member.terms.mean_of for member in group]
        if _has_weights_with_a_mean_of_one(group):
            raise NotRepeatableError("the loss reads a tensor whose mean is 1 on each rank, as normalised weights have")
        return Weighing(_weights(own.share * own.mean_of / sum(terms), group), not grows, terms)
    # Several counts may fit by chance. The right one leaves a correct job, and most faulty ones, a whole factor.
    found = list(_by_counts(own, own_counts, divisors, group, groups))
    if own.kind != "mean" and (presumed := _by_a_count_to_come(own, divisors, group, groups)):
        found.append(presumed)
    if found:
        return max(found, key=lambda each: (is_whole(each.weights[0]), is_whole(sum(each.weights))))
    if own.kind == "sum" and (found_way := _normalised_weights(group)):
        return Weighing(_weights_of_weighted(own, own_counts, found_way, group), False)
    rows = [count for way, count in first.items() if (way.what, way.part) == ("shape", 1) and count]
    fixed = [value for value in divisors if all(has(one.terms.divisors, value) for each in groups for one in each)]
    is_sum = own.kind != "hidden" and not is_mean and all(value < 1 or value in fixed for value in divisors)
    # One may be the number of rows times a longest length.
    multiples = (value for value in fixed for count in rows if value >= count and is_whole(value / count))
    multiple = next(multiples, None) if is_sum else None
    if is_sum and multiple is None:
        # A division by the rows would not show if there is one, or as many as there are microbatches.
        is_plain = not grows and bool(rows) and not any(has(rows, value) for value in (1, *removed))
        return Weighing(_weights(own.share, group), is_plain, is_sum=True)
    # Most losses are means. A hidden one is taken to be that over the labels, if some of those are ignored.
    terms = (_unignored_labels(group) if own.kind == "hidden" else []) or [1.0] * len(group)
    parts = zip(_weights(own.share, group), terms, strict=True)
    return Weighing([weight * count / sum(terms) for weight, count in parts], False, multiple=multiple)


def are_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_CLOSE)


def has(values: Iterable[float], wanted: float) -> bool:
    return any(are_close(value, wanted) for value in values)


def rounded(factor: float) -> float:
    """A whole number, or the inverse of one, where it is that but for rounding."""
    if not is_whole(factor):
        return factor
    return round(factor) if factor >= 1 else 1 / round(1 / factor)


def is_whole(factor: float) -> bool:
    larger = max(factor, 1 / factor) if factor > 0 else math.inf
    return larger < 1 / _CLOSE and are_close(larger, round(larger))


def _weights(share: float, group: Sequence[Member]) -> list[float]:
    return [share / member.terms.share for member in group]


def _by_counts(
    own: Terms, own_counts: Counts, divisors: list[float], group: Sequence[Member], groups: Sequence[Sequence[Member]]
) -> Iterator[Weighing]:
    """Where a divisor is a count: of one microbatch, or else of all that the script takes in a step.

    A script that shares one batch out among its ranks has counted all of the job's rows by itself.
    """
    everyone = [member for each in groups for member in each]
    ways = [way for way in group[0].counts if all(way in member.counts for member in everyone)]
    of_one = [(way, count, group) for way in ways for count in (group[0].counts[way], own_counts.get(way, 0))]
    counted = ([each[0] for each in groups], everyone)
    of_all = [(way, sum(member.counts[way] for member in taken), everyone) for way in ways for taken in counted]
    fitting = [each for each in of_one if has(divisors, each[1])] or [each for each in of_all if has(divisors, each[1])]
    for way, count, members in fitting:
        if total := sum(member.counts[way] for member in members):
            terms = [sum(each.counts[way] for each in members if each.data_rank == one.data_rank) for one in group]
            size = count if way.what == "shape" and count != total else None
            yield Weighing(_weights(own.share * count / total, group), True, terms, size=size)


def _by_a_count_to_come(
    own: Terms, divisors: list[float], group: Sequence[Member], groups: Sequence[Sequence[Member]]
) -> Weighing | None:
    """The script has counted a whole step of data of its own, of which only the microbatches so far are known.

    The job's divisors only suggest what it counts. The end of the step has to bear that out.
    """
    everyone, theirs = [member for each in groups for member in each], groups[0][0].terms.divisors
    whole = [value for value in divisors if value > 1 and is_whole(value)]
    unknown = [value for value in whole if not has(theirs, value)] or whole  # it may be the job's count by chance
    ways = [way for way in group[0].counts if all(way in member.counts for member in everyone)]
    for way in ways if len(groups) > 1 and len(unknown) == 1 else ():
        by_rank = [sum(each.counts[way] for each in everyone if each.data_rank == one.data_rank) for one in group]
        if (total := sum(by_rank)) and any(has(theirs, count) for count in (total, total / len(group), by_rank[0])):
            return Weighing(_weights(own.share * unknown[0] / total, group), True, by_rank, presumed=(way, unknown[0]))
    return None


def _normalised_weights(group: Sequence[Member]) -> Way | None:
    """A sum is a mean if its terms have weights that add up to about 1."""
    for way, total in group[0].counts.items():
        is_fraction = 0 < total < min(2 * len(group) + 1, group[0].counts.get(way._replace(what="nonzero"), 0) / 2)
        if (way.what, way.part) == ("sum", 0) and is_fraction and all(each.counts.get(way, 0) > 0 for each in group):
            return way
    return None


def _has_weights_with_a_mean_of_one(group: Sequence[Member]) -> bool:
    """As `mask / mask.mean()`, where the members have different numbers of terms."""
    for way in (way for way in group[0].counts if (way.what, way.part) == ("sum", 0)):
        terms = {member.counts.get(way._replace(what="nonzero")) for member in group}
        if len(terms) > 1 and all(are_close(member.counts.get(way, 0), member.terms.mean_of) for member in group):
            return True
    return False


def _weights_of_weighted(own: Terms, own_counts: Counts, way: Way, group: Sequence[Member]) -> list[float]:
    """On one device all terms have one weight, and together what the script gives its own."""
    totals = [member.counts[way] for member in group]
    terms = [member.counts[way._replace(what="nonzero")] for member in group]
    together = own_counts[way] if is_whole(own_counts.get(way, 0)) else sum(totals) / len(group)
    parts = zip(_weights(own.share, group), terms, totals, strict=True)
    return [weight * together * count / sum(terms) / total for weight, count, total in parts]


def _unignored_labels(group: Sequence[Member]) -> list[float]:
    for way in (way for way in group[0].counts if (way.what, way.part) == ("labels", 0)):
        counts = [member.counts.get(way, 0) for member in group]
        sizes = [
            max((n for w, n in each.counts.items() if w[:2] == (way.tensor, "shape")), default=0) for each in group
        ]
        if counts != sizes and all(counts):
            return counts
    return []


def _remove(values: list[float], wanted: float) -> bool:
    found = next((value for value in values if are_close(value, wanted)), None)
    if found is not None:
        values.remove(found)
    return found is not None
