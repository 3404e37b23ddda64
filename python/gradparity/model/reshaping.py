"""Gives a run's tensors the names and shapes that another run has for them, where it fuses, splits or transposes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import InputError
from .tensors import Part

_OF_PARAMETERS = ("param", "grad", "clipped", "updated", "state")


@dataclass(frozen=True)
class Segment:
    """`size` places along `dim` from `start` on are, in the other run's tensor `name`, those from `to` on."""

    name: str
    shape: tuple[int, ...]  # of that tensor
    dim: int
    start: int
    to: int
    size: int
    transposed: bool  # first, so `dim` is the other run's


@dataclass(frozen=True)
class Reshaping:
    segments: Mapping[str, Sequence[Segment]] = field(default_factory=dict)  # by this run's name of the parameter

    def parts(self, keyed: Iterable[tuple[str, Part]]) -> Iterator[tuple[str, Part]]:
        """Views, so that they serve for loading values too."""
        for key, part in keyed:
            kind, name, slot = _split(key)
            if name not in self.segments:
                yield key, part
            for segment in self.segments.get(name, ()):
                yield from (
                    (f"{kind}/{segment.name}{slot}", piece) for piece in _pieces(name, part, segment, bool(slot))
                )

    def keys(self, key: str) -> list[str]:
        """Those that take the place of a key, or of a parameter's name."""
        kind, name, slot = _split(key) if "/" in key else ("", key, "")
        names = dict.fromkeys(segment.name for segment in self.segments.get(name, ()))
        return [f"{kind}/{each}{slot}" if kind else each for each in names] or [key]

    def header(self, value: Any) -> Any:
        """With the keys and names in its lists, and the keys of its objects, replaced."""
        if not self.segments or not isinstance(value, (dict, list)):
            return value
        if isinstance(value, dict):
            keys = {key: self.keys(key) if "/" in key else [key] for key in value}
            return {new: self.header(value[key]) for key in value for new in keys[key]}
        if all(isinstance(item, str) for item in value):
            return list(dict.fromkeys(new for item in value for new in self.keys(item)))
        return [self.header(item) for item in value]


def _split(key: str) -> tuple[str, str, str]:
    kind, _, rest = key.partition("/")
    name, slash, slot = rest.rpartition("/") if kind == "state" else (rest, "", "")
    return kind, name if kind in _OF_PARAMETERS else "", slash + slot


def _pieces(name: str, part: Part, segment: Segment, is_slot: bool) -> Iterator[Part]:
    values, layout = part.values, part.layout
    if is_slot and len(layout.shape) != len(segment.shape):
        yield from [part] if not layout.shape and segment.to == 0 else ()  # a count of steps, once
        return
    if layout.flat is not None:
        raise InputError(f"{name} is held as a flat range, which --map cannot reshape; give the commands in reverse")
    if segment.transposed:
        values, layout = values.movedim(0, 1), layout.moved(0, 1)
    passed = 0
    for span in layout.spans[segment.dim]:
        first, end = max(span.start, segment.start), min(span.stop, segment.start + segment.size)
        if first < end:
            place = range(first + segment.to - segment.start, end + segment.to - segment.start)
            placed = replace(layout.with_dim(segment.dim, (place,)), shape=segment.shape)
            yield Part(values.narrow(segment.dim, passed + first - span.start, end - first), placed)
        passed += len(span)
