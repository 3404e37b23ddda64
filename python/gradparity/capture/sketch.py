"""Sketches as a capture stores them. docs/capture-format.md specifies them."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fold import BUCKETS, STATISTICS, Place, fold, mix
from .layout import Layout
from .precision import STORED_DTYPES

SAMPLES, HEAD = 256, 16
HEADER = {"size": BUCKETS, "samples": SAMPLES, "seed": 0}
KINDS_WITH_ROWS = ("activation", "activation_grad", "input_grad", "local_grad")
KINDS = ("param", "buffer", "state", "grad", "clipped", "updated", "updated_buffer", *KINDS_WITH_ROWS)
_FP32_RANGE = (1e-24, 1e24)  # sums of such values stay far from the ends of fp32's range


class Sketch(NamedTuple):
    """What is stored, on the CPU, and the fields of its entry."""

    values: Tensor
    fields: dict[str, Any]


class Folded(NamedTuple):
    """A sketch that is still on its device."""

    sums: Tensor  # those of `fold`, and then any samples
    dtype: torch.dtype
    shape: torch.Size
    fields: Mapping[str, Any]
    wide: bool = False  # it is stored in fp64, even if it does not need that


def is_for_sketching(kind: str, layout: Layout, row_dim: int | None = None) -> bool:
    sizes = (size for dim, size in enumerate(layout.shape) if dim != row_dim)
    return kind in KINDS and math.prod(sizes) > BUCKETS


def needs_fp64(dtype: torch.dtype) -> bool:
    return dtype == torch.float64 or not dtype.is_floating_point


def place_of(values: Tensor, fields: Mapping[str, Any]) -> Place:
    """`fields` are those of the block's entry."""
    shape = tuple(fields["shape"])
    offset = tuple(fields.get("offset", [0] * len(shape)))
    if "flat_offset" in fields:
        return Place(shape, offset, tuple(fields.get("extent", shape)), fields["flat_offset"])
    return Place(shape, offset, tuple(values.shape))


def sketches_of(values: Tensor, layout: Layout, row_dim: int | None = None) -> list[Sketch]:
    return fetch(list(fold_blocks(values, layout, row_dim)))


def fold_blocks(values: Tensor, layout: Layout, row_dim: int | None = None, wide: bool = False) -> Iterator[Folded]:
    """One for each block or, if the tensor has rows, for each row of each block. Nothing waits for the device."""
    if row_dim is not None:
        layout = layout.with_dim(row_dim, (range(1),), 1)
    for part in [values] if row_dim is None else values.split(1, row_dim):
        for index, fields in layout.blocks() if part.numel() else ():
            block = part[index]
            place = place_of(block, fields)
            wanted = _sampled(place, block.numel()).to(block.device, non_blocking=True)
            # Not every dtype can be indexed.
            bits = block.view(torch.uint8) if block.element_size() == 1 else block
            taken = bits.take(wanted).view(block.dtype).double().nan_to_num_(0, 0, 0)
            yield Folded(torch.cat([fold(block, place), taken]), block.dtype, block.shape, fields, wide)


def fetch(folded: list[Folded]) -> list[Sketch]:
    """With one copy from each device, and so one wait for it."""
    on_host: dict[torch.device, Iterator[Tensor]] = {}
    for device in {each.sums.device for each in folded}:
        own = [each.sums for each in folded if each.sums.device == device]
        on_host[device] = iter(torch.cat(own).cpu().split([len(sums) for sums in own]))
    return [_pack(next(on_host[each.sums.device]), *each[1:]) for each in folded]


def _pack(sums: Tensor, dtype: torch.dtype, shape: torch.Size, fields: Mapping[str, Any], wide: bool) -> Sketch:
    end = BUCKETS + len(STATISTICS)
    found = dict(zip(STATISTICS, sums[BUCKETS:end].tolist(), strict=True))
    least, most = _FP32_RANGE
    wide = wide or needs_fp64(dtype) or not (found["peak"] == 0 or least <= found["peak"] <= most)
    values = torch.cat([sums[:BUCKETS], sums[end:]]).nan_to_num_(0, 0, 0).to(torch.float64 if wide else torch.float32)
    statistics = {name: value if math.isfinite(value) else "inf" for name, value in found.items()}
    counts = {name: int(found[name]) for name in ("nans", "infinities")}
    return Sketch(
        values, {**fields, "sketch": {"dtype": STORED_DTYPES[dtype], "shape": list(shape), **statistics, **counts}}
    )


@functools.lru_cache(maxsize=256)
def _sampled(place: Place, count: int) -> Tensor:
    """Where the samples lie among a block's `count` values, and then its first few."""
    size = math.prod(place.shape)
    found = []
    for sample in range(SAMPLES):
        position, index, stride = sample * size // SAMPLES + mix(sample + 1) % (size // SAMPLES), 0, 1
        for whole, start, extent in zip(place.shape[::-1], place.offset[::-1], place.extent[::-1], strict=True):
            position, at = divmod(position, whole)
            if not start <= at < start + extent:
                break
            index, stride = index + (at - start) * stride, stride * extent
        else:
            found.append(index - place.start)
    return torch.tensor([*(index for index in found if 0 <= index < count), *range(min(HEAD, count))], device="cpu")
