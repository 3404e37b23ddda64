"""The sums of a sketch, computed where the values are. docs/capture-format.md specifies them."""

import ctypes
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..errors import InputError, say
from ..program import find_program
from . import cuda_kernel

BUCKETS = 512
STATISTICS = ("squares", "absolutes", "peak", "nans", "infinities")  # they follow the buckets, as in fold.h
_PEAK = BUCKETS + STATISTICS.index("peak")
_CHUNK = 1 << 21  # elements at a time, so that what is needed beside them stays under 48 MiB
_LEAST_PER_THREAD = 1 << 16
_MOST_BLOCKS, _SEGMENTS_PER_BLOCK = 512, 32  # of a kernel, whose blocks each leave 24 KiB of sums
_NATIVE = (torch.float64, torch.float32, torch.bfloat16)
_T = TypeVar("_T", int, Tensor)


class Place(NamedTuple):
    """Where values lie: they fill the flattened box from `start` on."""

    shape: tuple[int, ...]
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    start: int = 0


def mix(x: _T) -> _T:
    """The hash behind every sign, bucket and sampled position."""
    for _ in range(2):
        x = (x ^ x >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return x ^ x >> 16


def fold(values: Tensor, place: Place) -> Tensor:
    """The buckets and the statistics, in fp64 on the values' device."""
    sums = torch.zeros(BUCKETS + len(STATISTICS), dtype=torch.float64, device=values.device)
    kernel = _kernel_on(values.device)
    if kernel is None and (values.device.type != "cpu" or _native_fold() is None):
        _fold_with_torch(_runs(values, place, _CHUNK, _CHUNK // 4), math.prod(place.shape), sums)
        return sums
    most = values.numel() if values.is_contiguous() and values.dtype in _NATIVE else _CHUNK
    for runs in _runs(values, place, most, min(most, 8 * _CHUNK)):
        if kernel:
            add(sums, _fold_with_kernel(kernel, runs))
        else:
            _fold_natively(runs, sums)
    return sums


def add(sums: Tensor, more: Tensor) -> None:
    peak = torch.maximum(sums[_PEAK], more[_PEAK])
    sums += more
    sums[_PEAK] = peak


class _Runs(NamedTuple):
    """Each row of `values` is a stretch of the flattened whole tensor."""

    values: Tensor
    starts: list[int]

    def as_native(self) -> Tensor:
        """The values as the C++ loop and the CUDA kernel read them."""
        return (self.values if self.values.dtype in _NATIVE else self.values.double()).contiguous()


def _pieces(values: Tensor, most: int) -> Iterator[Tensor]:
    """The elements in order, as flat tensors. Only one piece at a time is ever a copy."""
    if values.is_contiguous() or values.ndim == 1 or values.numel() <= most:
        yield from values.reshape(-1).split(most)
    else:
        for rows in values.split(max(1, most // values[0].numel())):
            yield from _pieces(rows[0] if len(rows) == 1 else rows, most)


def _runs(values: Tensor, place: Place, most: int, most_apart: int) -> Iterator[_Runs]:
    """At most `most` elements at a time, or `most_apart` if they lie in several runs, which need an index."""
    shape, offset, extent, at = place
    inner = max((dim for dim in range(len(shape)) if extent[dim] != shape[dim]), default=0)
    length = math.prod(extent[inner:])
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    first = sum(start * stride for start, stride in zip(offset, strides, strict=True))

    def start_of(run: int) -> int:
        position = first
        for dim in reversed(range(inner)):
            run, index = divmod(run, extent[dim])
            position += index * strides[dim]
        return position

    for piece in _pieces(values, most_apart if inner > 0 else most):
        done = 0
        while left := len(piece) - done:
            run, into = divmod(at, length)
            count = 1 if into else max(1, left // length)
            size = count * min(length - into, left)
            yield _Runs(piece[done : done + size].view(count, -1), [start_of(run + i) + into for i in range(count)])
            at, done = at + size, done + size


@functools.cache
def _native_fold() -> Any:
    """The C++ loop, which lies beside the program. A machine that only records may have neither."""
    try:
        library = find_program().resolve().with_name("gradparity-fold.so")
    except InputError:
        return None
    if not library.exists():
        return None
    function = ctypes.CDLL(str(library)).gradparity_fold_in_team
    function.argtypes = [
        ctypes.c_void_p,
        ctypes.c_int,
        ctypes.c_int64,
        ctypes.c_int64,
        *[ctypes.c_void_p] * 3,
        ctypes.c_uint,
    ]
    function.restype = None
    return function


@functools.cache
def _team() -> Any:
    """What starts PyTorch's own OpenMP threads, if it has any."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def _fold_natively(runs: _Runs, sums: Tensor) -> None:
    values = runs.as_native()
    starts = (ctypes.c_int64 * len(runs.starts))(*runs.starts)
    threads = min(torch.get_num_threads(), values.numel() // _LEAST_PER_THREAD)
    _native_fold()(values.data_ptr(), values.element_size(), *values.shape, starts, sums.data_ptr(), _team(), threads)


@functools.cache
def _kernel_on(device: torch.device) -> cuda_kernel.Launch | None:
    """It is used only if it meets the specification's test vector on this very device."""
    if device.type == "cpu":
        return None
    try:
        return _verified(cuda_kernel.load(device), device)
    except OSError as error:
        say(f"sketches on {device} take PyTorch's operators, which are slower, as the kernel cannot be used: {error}")
        return None


def _verified(kernel: cuda_kernel.Launch, device: torch.device) -> cuda_kernel.Launch:
    block = (torch.arange(1500, device=device) % 7 - 2).view(30, 50)[10:, 5:45]
    for dtype in _NATIVE:
        sums = _fold_with_kernel(kernel, _Runs(block.to(dtype), list(range(505, 1500, 50)))).tolist()
        weighted = sum(number * bucket for number, bucket in enumerate(sums[:BUCKETS], 1))
        if [weighted, *sums[BUCKETS:]] != [-3031, 4015, 1489, 4, 0, 0]:
            raise OSError(f"it fails the test vector in {dtype}")
    return kernel


def _fold_with_kernel(kernel: cuda_kernel.Launch, runs: _Runs) -> Tensor:
    """Nothing here waits for the device."""
    values = runs.as_native()
    count, length = values.shape
    across = min(_MOST_BLOCKS, length // (_SEGMENTS_PER_BLOCK * BUCKETS) + 1)
    grid = (across, min(count, _MOST_BLOCKS // across))
    starts = torch.tensor(runs.starts, device="cpu").to(values.device, non_blocking=True)
    parts = values.new_empty((math.prod(grid), 1 + len(STATISTICS), BUCKETS), dtype=torch.float64)
    kernel(
        grid, BUCKETS, [values.data_ptr(), values.element_size(), count, length, starts.data_ptr(), parts.data_ptr()]
    )
    totals = parts.sum(0)
    sums = torch.cat([totals[0], totals[1:].sum(1)])
    sums[_PEAK] = parts[:, 1 + _PEAK - BUCKETS].amax()
    return sums


_turns: dict[torch.device, Tensor] = {}


def _turns_on(device: torch.device, segments: int) -> Tensor:
    """By how much each segment is turned, for at least so many."""
    if len(_turns.get(device, ())) < segments:
        turns = torch.empty(segments, dtype=torch.int16, device=device)
        for start in range(0, segments, _CHUNK // 8):
            numbers = torch.arange(start, min(start + _CHUNK // 8, segments), device=device)
            turns[start : start + len(numbers)] = mix(2 * numbers + 1 & 0xFFFFFFFF) % (2 * BUCKETS)
        _turns[device] = turns
    return _turns[device]


@functools.cache
def _offsets_on(device: torch.device) -> Tensor:
    """Each offset in a segment, and a whole length more where its sign is negative."""
    offsets = torch.arange(BUCKETS, device=device)
    return (offsets + (mix(2 * offsets) & 1) * BUCKETS).int()


def _fold_with_torch(all_runs: Iterator[_Runs], size: int, sums: Tensor) -> None:
    """Nothing here waits for the device. Each further length of bins changes the sign."""
    device = sums.device
    turns, offsets = _turns_on(device, size // BUCKETS + 1), _offsets_on(device)
    bins = sums.new_zeros(4 * BUCKETS)
    found = []
    for runs, starts in all_runs:
        length = runs.shape[1]
        if len(starts) == 1:
            segment, into = divmod(starts[0], BUCKETS)
            index = (turns[segment : (starts[0] + length - 1) // BUCKETS + 1, None] + offsets).view(-1)[
                into : into + length
            ]
        else:
            first = torch.tensor(starts, device="cpu").to(device, non_blocking=True)
            positions = (first[:, None] + torch.arange(length, device=device)).view(-1)
            index = turns[positions // BUCKETS] + offsets[positions % BUCKETS]
        values = runs.to(torch.float64, copy=True).reshape(-1)
        # Counting by a sum would first make an int64 of each element.
        counts = [torch.count_nonzero(test(values)) for test in (torch.isnan, torch.isposinf, torch.isneginf)]
        bins.index_add_(0, index, values.nan_to_num_(0, 0, 0))
        del index
        norms = [torch.linalg.vector_norm(values, order) for order in (2, 1, math.inf)]
        found.append(torch.stack([*norms, *counts]))
        del values
    norm, absolutes, peak, nans, above, below = torch.stack(found).unbind(1)
    lengths = bins.view(2, 2, BUCKETS).sum(0)
    sums[:BUCKETS] = lengths[0] - lengths[1]
    sums[BUCKETS:] = torch.stack([(norm * norm).sum(), absolutes.sum(), peak.max(), nans.sum(), (above + below).sum()])
