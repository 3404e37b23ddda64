"""Which part of a whole tensor a rank holds. Plain geometry, without PyTorch."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import InputError

Spans = tuple[range, ...]  # the indices held of one dimension, in the order in which they are stored


@dataclass(frozen=True)
class Split:
    """Dimension `dim` is cut into equal parts over the mesh axis `axis`.

    For a fused weight, `sections` gives the whole sizes of its parts, such as Q, K and V. Each is cut on its own.
    """

    axis: str
    dim: int = 0
    sections: Sequence[int] | None = None


@dataclass(frozen=True)
class Block:
    """The tensor is the block at `offset` of a whole tensor of this `shape`.

    With `flat_offset` it is instead a 1-D range that starts there in the flattened whole tensor.
    """

    shape: Sequence[int]
    offset: Sequence[int] | None = None
    flat_offset: int | None = None


def length(spans: Spans) -> int:
    return sum(map(len, spans))


def take(spans: Spans, wanted: range) -> Spans:
    """The indices that are stored at the `wanted` positions."""
    taken: list[range] = []
    start = 0
    for span in spans:
        part = span[max(wanted.start - start, 0) : max(wanted.stop - start, 0)]
        start += len(span)
        if part:
            taken.append(part)
    return tuple(taken)


def chunk(spans: Spans, count: int, index: int) -> Spans:
    """One of `count` parts as `torch.chunk` cuts them: all but the last few have the size rounded up."""
    size = -(-length(spans) // count)
    return take(spans, range(size * index, size * (index + 1)))


@dataclass(frozen=True)
class Layout:
    """Where a local tensor lies in the whole one."""

    shape: tuple[int, ...]
    spans: tuple[Spans, ...]  # by dimension
    flat: int | None = None  # the local tensor is 1-D, and starts here in the flattened block
    partial: Mapping[str, str] = field(default_factory=dict)
    flat_size: int | None = None  # needed where a flat range crosses sections

    @staticmethod
    def whole(shape: Sequence[int]) -> "Layout":
        return Layout(tuple(shape), tuple((range(size),) for size in shape))

    @property
    def extent(self) -> tuple[int, ...]:
        return tuple(map(length, self.spans))

    @property
    def is_whole(self) -> bool:
        return self.flat is None and self.extent == self.shape

    def with_dim(self, dim: int, spans: Spans, size: int | None = None) -> "Layout":
        shape, all_spans = list(self.shape), list(self.spans)
        shape[dim], all_spans[dim] = shape[dim] if size is None else size, spans
        return replace(self, shape=tuple(shape), spans=tuple(all_spans))

    def moved(self, source: int, destination: int) -> "Layout":
        """As `movedim` leaves it."""
        order = [dim for dim in range(len(self.shape)) if dim != source]
        order.insert(destination, source)
        return replace(self, shape=tuple(self.shape[d] for d in order), spans=tuple(self.spans[d] for d in order))

    def within(self, outer: "Layout | None") -> "Layout":
        """This layout, where what it takes for the whole tensor is itself the part that `outer` describes."""
        if outer is None:
            return self
        if self.is_whole:
            return replace(outer, partial={**outer.partial, **self.partial})
        if outer.flat is not None:
            raise InputError("a flat range cannot be sharded again; describe the tensor by Split or by an offset")
        spans = tuple(
            tuple(part for span in inner for part in take(held, span))
            for inner, held in zip(self.spans, outer.spans, strict=True)
        )
        return replace(self, shape=outer.shape, spans=spans)

    def blocks(self) -> Iterator[tuple[tuple[slice, ...], dict[str, Any]]]:
        """For each stored block, its index into the local tensor and the fields of its entry."""
        common: dict[str, Any] = {"shape": list(self.shape)}
        if self.partial:
            common["partial"] = dict(self.partial)
        by_dim = [
            list(zip(spans, itertools.accumulate(map(len, spans), initial=0), strict=False)) for spans in self.spans
        ]
        for block in itertools.product(*by_dim):
            offset = [span.start for span, _ in block]
            if self.flat is None:
                index = tuple(slice(at, at + len(span)) for span, at in block)
                yield index, {**common, "offset": offset} if any(offset) else common
            elif any(len(spans) > 1 for spans in self.spans):
                if self.flat_size is None or any(len(spans) > 1 for spans in self.spans[1:]):
                    raise InputError("flat shards of a tensor that is cut in several sections are not supported")
                extent = [len(span) for span, _ in block]
                begin = block[0][1] * math.prod(extent[1:]) - self.flat
                first, end = max(begin, 0), min(begin + math.prod(extent), self.flat_size)
                if first < end:
                    yield (
                        (slice(first, end),),
                        {**common, "offset": offset, "extent": extent, "flat_offset": first - begin},
                    )
            else:
                box = {} if self.extent == self.shape else {"offset": offset, "extent": list(self.extent)}
                yield (), {**common, **box, "flat_offset": self.flat}


def equal_cut(local: Sequence[int], dim: int, sections: int, count: int, index: int) -> Layout:
    """Of a tensor that holds one of `count` equal parts of each of a dimension's equal sections."""
    size = local[dim] // sections
    starts = ((section * count + index) * size for section in range(sections))
    spans = tuple(range(start, start + size) for start in starts) if count > 1 else (range(local[dim]),)
    return Layout.whole(local).with_dim(dim, spans, local[dim] * count)


def declared_layout(
    name: str, declared: object, local: Sequence[int], axes: Mapping[str, tuple[int, int]]
) -> Layout | None:
    """Checks what the user's placement function returned. `axes` has each axis's size, and this rank's index."""
    if declared is None:
        return None
    if isinstance(declared, Split):
        return _split_layout(name, declared, local, axes)
    if not isinstance(declared, Block):
        raise InputError(f"placement returned {declared!r} for {name}; return a Split, a Block or None")
    whole = Layout.whole(declared.shape)
    if declared.flat_offset is not None:
        elements = math.prod(whole.shape)
        if declared.offset is None and len(local) == 1 and 0 <= declared.flat_offset <= elements - local[0]:
            return replace(whole, flat=declared.flat_offset)
    else:
        offset = declared.offset or [0] * len(local)
        if len(offset) == len(local) == len(whole.shape):
            spans = [range(start, start + size) for start, size in zip(offset, local, strict=True)]
            if all(span.start >= 0 and span.stop <= size for span, size in zip(spans, whole.shape, strict=True)):
                return replace(whole, spans=tuple((span,) for span in spans))
    raise InputError(f"placement: {name} has the local shape {list(local)}, which does not fit {declared}")


def _split_layout(name: str, split: Split, local: Sequence[int], axes: Mapping[str, tuple[int, int]]) -> Layout | None:
    if not axes:
        return None  # so that the unsharded run can be given the same function
    if split.axis not in axes:
        raise InputError(f"placement: {name} is split over {split.axis!r}, but the axes are {list(axes)}; see mesh=")
    if not -len(local) <= split.dim < len(local):
        raise InputError(f"placement: {name} has the local shape {list(local)}, and so no dimension {split.dim}")
    count, index = axes[split.axis]
    sections = list(split.sections or [local[split.dim] * count])
    starts = itertools.accumulate(sections, initial=0)
    spans = tuple(
        part
        for start, size in zip(starts, sections, strict=False)
        for part in chunk((range(start, start + size),), count, index)
    )
    if length(spans) != local[split.dim]:
        raise InputError(
            f"placement: {name} has the local shape {list(local)}, but {split} gives this rank {length(spans)} "
            "along that dimension; sections are the sizes before the cut"
        )
    return Layout.whole(local).with_dim(split.dim, spans, sum(sections))
