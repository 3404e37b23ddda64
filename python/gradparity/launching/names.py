"""Pairs a run's parameters with the other run's: by their names, behind a wrapper's prefix, or by the user's map."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import BadFileError, GradparityError
from ..model.modules import Named
from ..model.parameters import Parameter
from ..model.reshaping import Reshaping, Segment

Shapes = Mapping[str, Sequence[int]]
_MOST_LISTED = 6


@dataclass
class Pairing:
    parameters: dict[str, str] = field(default_factory=dict)  # the other run's names, by those that are merely renamed
    modules: dict[str, str] = field(default_factory=dict)
    segments: dict[str, list[Segment]] = field(default_factory=dict)
    blocks: list[str] | None = None  # whose outputs can be compared, where a map has paired the modules

    @property
    def is_trivial(self) -> bool:
        return not (self.parameters or self.segments or self.modules)

    @property
    def reshaping(self) -> Reshaping:
        return Reshaping(self.segments)

    def rename(self, modules: list[Named], parameters: list[Parameter]) -> list[Named]:
        for parameter in parameters:
            parameter.name = self.parameters.get(parameter.name, parameter.name)
            parameter.owner = self.modules.get(parameter.owner, parameter.owner)
        return [replace(named, name=self.modules.get(named.name, named.name)) for named in modules]

    def partners(self, name: str) -> list[str]:
        return self.reshaping.keys(name) if name in self.segments else [self.parameters.get(name, name)]


def shapes_in(headers: Sequence[Mapping[str, Any]], kind: str = "param") -> dict[str, list[int]]:
    entries = (entry for header in headers for entry in header["tensors"] if entry["key"].startswith(f"{kind}/"))
    return {entry["key"].partition("/")[2]: entry["shape"] for entry in entries}


def pair(own: Shapes, modules: list[Named], headers: Sequence[Mapping[str, Any]], names: Any, is_job: bool) -> Pairing:
    """`headers` are the other run's, and `names` is the map or None. `is_job` says which side of its rules is `own`."""
    theirs, own_modules = shapes_in(headers), [named.name for named in modules]
    if names is None:
        pairing = _behind_prefixes(list(own), own_modules, set(theirs))
    else:
        pairing = Pairing()
        for number, rule in enumerate(names["rules"]):
            sides = (rule["job"], rule["reference"]) if is_job else (rule["reference"], rule["job"])
            _apply(_Rule(f"{names['source']}: names[{number}]", *sides, rule, is_job), own, theirs, pairing)
        pairing.modules = _modules_alike(pairing, list(own), own_modules, list(shapes_in(headers, "activation")))
        pairing.blocks = list(pairing.modules.values())
    taken = {partner for name in own for partner in pairing.partners(name)}
    lone = [name for name in own if not set(pairing.partners(name)) <= theirs.keys()]
    if lone and (others := [name for name in theirs if name not in taken]):
        raise GradparityError(_without_partners(lone, others, is_job))
    return pairing


def _without_partners(own: list[str], theirs: list[str], is_job: bool) -> str:
    def listed(names: list[str], others: list[str]) -> str:
        shown = [
            f"{name} (nearest: {difflib.get_close_matches(name, others, 1, 0)[0]})" for name in names[:_MOST_LISTED]
        ]
        return ", ".join(shown) + (f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else "")

    job, reference = (own, theirs) if is_job else (theirs, own)
    return (
        f"some parameters have no partner. In the job: {listed(job, reference)}. In the other run: "
        f"{listed(reference, job)}. Pair them with --map FILE"
    )


def _prefixes(names: list[str]) -> Iterator[str]:
    """That all have, the shortest first."""
    labels = os.path.commonprefix([name.split(".")[:-1] for name in names])
    return ("".join(f"{label}." for label in labels[:count]) for count in range(len(labels) + 1))


def _behind_prefixes(own: list[str], modules: list[str], theirs: set[str]) -> Pairing:
    pairs = ((mine, other) for mine in _prefixes(own) for other in _prefixes(sorted(theirs)))
    fitting = ((a, b) for a, b in pairs if theirs.issuperset(b + name.removeprefix(a) for name in own))
    mine, other = next(fitting, ("", ""))
    if mine == other:
        return Pairing()
    inside = (name for name in modules if name and f"{name}.".startswith(mine))
    return Pairing(
        {name: other + name.removeprefix(mine) for name in own},
        {name: (other + f"{name}.".removeprefix(mine))[:-1] for name in inside},
    )


def _modules_alike(pairing: Pairing, own: list[str], modules: list[str], recorded: list[str]) -> dict[str, str]:
    """For each module whose output the other run has recorded, the innermost that holds its weights and no other."""

    def around(name: str) -> list[str]:
        return [name[: dot.start()] for dot in re.finditer(r"\.", name)]

    held: dict[str, set[str]] = {}  # the other run's names, by this run's module
    theirs: dict[str, set[str]] = {}
    for name in own:
        for module in around(name):
            held.setdefault(module, set()).update(pairing.partners(name))
        for partner in pairing.partners(name):
            for module in around(partner):
                theirs.setdefault(module, set()).add(partner)
    by_weights = {frozenset(held[name]): name for name in modules if name in held}
    found = ((by_weights.get(frozenset(theirs.get(name, ()))), name) for name in recorded)
    return {mine: other for mine, other in found if mine}


@dataclass(frozen=True)
class _Rule:
    where: str
    own: list[str]  # patterns
    theirs: list[str]
    fields: Mapping[str, Any]
    is_job: bool


def _apply(rule: _Rule, own: Shapes, theirs: Shapes, pairing: Pairing) -> None:
    pattern = re.compile("(.*)".join(map(re.escape, rule.theirs[0].split("*"))))
    matches = [match.groups() for name in theirs if (match := pattern.fullmatch(name))]
    if not matches:
        nearest = difflib.get_close_matches(rule.theirs[0], list(theirs), 1, 0)
        side = "reference" if rule.is_job else "job"
        raise BadFileError(
            f"{rule.where}.{side}: no parameter fits {rule.theirs[0]}; the nearest is {''.join(nearest)}"
        )
    for groups in matches:
        mine, other = ([_filled(each, groups) for each in side] for side in (rule.own, rule.theirs))
        if all(name not in own or name in pairing.parameters or name in pairing.segments for name in mine):
            continue  # an earlier rule has paired them, or this rank has none of them
        if missing := [name for names, run in ((mine, own), (other, theirs)) for name in names if name not in run]:
            raise BadFileError(f"{rule.where}: there is no parameter {missing[0]}; correct its pattern")
        if len(mine) == len(other) and not (rule.fields["transposed"] and len(own[mine[0]]) > 1):
            pairing.parameters[mine[0]] = other[0]
            continue
        for name, segment in _segments(
            rule, {name: own[name] for name in mine}, {name: theirs[name] for name in other}
        ):
            pairing.segments.setdefault(name, []).append(segment)


def _filled(pattern: str, groups: Sequence[str]) -> str:
    return "".join(text + group for text, group in zip(pattern.split("*"), (*groups, ""), strict=True))


def _segments(rule: _Rule, own: Shapes, theirs: Shapes) -> Iterator[tuple[str, Segment]]:
    """A fused tensor has, for each group in turn, that group's share of each of its parts."""
    rank = len(next(iter(theirs.values())))
    turns, groups = rule.fields["transposed"] and rank > 1, rule.fields["groups"]
    dim = rule.fields["dim"] if rank > 1 else 0
    dim = 1 - dim if turns and rule.is_job and dim < 2 else dim  # it is given for the job's tensor
    turned = {name: [*shape[1::-1], *shape[2:]] if turns else list(shape) for name, shape in own.items()}
    fused, parts = (turned, theirs) if len(theirs) > 1 else (theirs, turned)
    [(fused_name, whole)] = fused.items()
    fits = dim < rank and len({(len(s), *s[:dim], *s[dim + 1 :]) for s in (whole, *parts.values())}) == 1
    if not fits or sum(s[dim] for s in parts.values()) != whole[dim] or any(s[dim] % groups for s in parts.values()):
        shapes = ", ".join(f"{name} is {list(shape)}" for name, shape in (*theirs.items(), *own.items()))
        raise BadFileError(f"{rule.where}: the shapes do not fit: {shapes}; correct its dim, groups or transposed")
    in_fused = 0
    for group in range(groups):
        for name, shape in parts.items():
            size = shape[dim] // groups
            if fused is theirs:
                yield name, Segment(fused_name, tuple(whole), dim, group * size, in_fused, size, turns)
            else:
                yield fused_name, Segment(name, tuple(shape), dim, in_fused, group * size, size, turns)
            in_fused += size
