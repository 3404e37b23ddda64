"""The judge's speed on large captures, small ones, and those of many ranks."""

import json
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from timing import PROGRAM, median_seconds, row

GIB = 2**30
# The data limit counts the heap and the threads' stacks, but no mapped capture.
SMALL_HEAP = {resource.RLIMIT_DATA: 256 * 2**20}


def write_rank(folder: Path, grads: dict[str, torch.Tensor], rank: int = 0, ranks: int = 1, **more: object) -> Path:
    """One rank's file, where each gradient is that rank's equal part of the first dimension."""
    entries = [
        {"key": key, "shape": [ranks * len(g), g.shape[1]], "offset": [rank * len(g), 0]} for key, g in grads.items()
    ]
    mesh = [{"name": "fsdp", "role": "data", "size": ranks, "index": rank}]
    header = {"format": 1, "step": 0, "rank": rank, "world_size": ranks, "mesh": mesh, "tensors": entries}
    folder.mkdir(exist_ok=True)
    path = folder / f"step0.rank{rank}.safetensors"
    save_file(grads, path, {"gradparity": json.dumps(header | more)})
    return path


def one_gib(dtype: torch.dtype, seed: int) -> dict[str, torch.Tensor]:
    """Gradients of 16 MiB each, which differ from another seed's by a rounding here and there."""
    values = torch.randn(4096 // dtype.itemsize, 4096, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(seed + 1))
    rounded = (values * (1 + noise * torch.finfo(dtype).eps / 64)).to(dtype)
    return {f"grad/layers.{i}.weight": rounded.roll(i) for i in range(64)}


def median_of(work: Callable[[], object], times: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(times))


def read_plainly(paths: list[Path]) -> None:
    buffer = bytearray(2**18)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def throughput(folder: Path) -> None:
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        paths = [write_rank(folder / side, one_gib(dtype, seed)) for seed, side in enumerate("ab")]
        ours = median_seconds(PROGRAM, "diff", folder / "a", folder / "b", limits=SMALL_HEAP)
        close = median_of(lambda paths=paths: torch.testing.assert_close(*map(load_file, paths)), 1)  # type: ignore[misc]
        plain = median_of(lambda paths=paths: read_plainly(paths), 5)  # type: ignore[misc]
        speeds = [f"{2 * GIB / seconds / 1e9:.2f} GB/s" for seconds in (ours, close, plain)]
        row(
            f"two 1 GiB captures, {name}",
            f"{speeds[0]}; assert_close {speeds[1]}; {close / ours:.1f}x",
            "15x",
            close >= 15 * ours,
        )
        row(f"two 1 GiB captures, {name}", f"plain read {speeds[2]}; {plain / ours:.2f}x", "0.6x", plain >= 0.6 * ours)


def ten_times(folder: Path) -> None:
    """Both sides are one folder, so that the page cache holds them."""
    grads, seconds = one_gib(torch.float32, 0), {}
    for size in (1, 10):
        for rank in range(size):
            write_rank(folder / str(size), grads, rank, size)
        seconds[size] = median_seconds(
            PROGRAM, "diff", folder / str(size), folder / str(size), times=3, limits=SMALL_HEAP
        )
    figures = f"{seconds[10]:.2f} s, {seconds[10] / seconds[1]:.1f} times 1 GiB's, with the heap limited to 256 MiB"
    row("two 10 GiB captures", figures, "in proportion", seconds[10] <= 12.5 * seconds[1])


def startup(folder: Path) -> None:
    write_rank(folder / "small", {f"grad/{i}": torch.randn(64, 64) for i in range(30)})
    for name, command in (("a small diff", ("diff", folder / "small", folder / "small")), ("--help", ("--help",))):
        seconds = median_seconds(PROGRAM, *command)
        row(name, f"{seconds:.3f} s", "0.2 s", seconds < 0.2)


def many_ranks(folder: Path) -> None:
    seconds = {}
    for ranks in (256, 1024):
        grads = {f"grad/layers.{i}.weight": torch.randn(8 * ranks, 1024) for i in range(16)}
        write_rank(folder / f"whole{ranks}", grads)
        for rank in range(ranks):
            write_rank(
                folder / f"cut{ranks}", {key: g[8 * rank : 8 * rank + 8] for key, g in grads.items()}, rank, ranks
            )
        sides = (folder / f"whole{ranks}", folder / f"cut{ranks}")
        seconds[ranks] = median_seconds(PROGRAM, "diff", *sides, limits={resource.RLIMIT_NOFILE: 256})
    growth = seconds[1024] / seconds[256]
    figures = f"{seconds[1024]:.2f} s under a limit of 256 files, {growth:.1f} times a quarter of the ranks and bytes"
    row("1,024 ranks, 512 MiB", figures, "in proportion", seconds[1024] <= 5 * seconds[256])


def write_step(folder: Path, tensors: int, ranks: int) -> Path:
    """A whole step of many small weights: before, with their gradients, clipped, and after. Its header lists them."""
    rows = 64 // ranks
    weight, grad = torch.randn(2, 64, 16, generator=torch.Generator().manual_seed(0))
    kinds = {"param": weight, "grad": grad, "clipped": grad, "updated": weight - 1e-2 * grad}
    names = [f"w{i}" for i in range(tensors)]
    lists = {
        "clips": [{"keys": names, "max_norm": 1e9}],
        "optimizers": [{"name": "SGD", "parameters": names}],
        "precision": {"compute": "fp32", "overrides": dict.fromkeys(names[::4], "fp32")},
    }
    for rank in range(ranks):
        part = slice(rank * rows, (rank + 1) * rows)
        held = {f"{kind}/w{i}": values[part].clone() for kind, values in kinds.items() for i in range(tensors)}
        write_rank(folder, held, rank, ranks, **lists)
    return folder


def many_tensors(folder: Path) -> None:
    def sides(tensors: int, ranks: int) -> tuple[Path, Path]:
        name = f"{tensors}-{ranks}"
        return write_step(folder / f"whole{name}", tensors, 1), write_step(folder / f"cut{name}", tensors, ranks)

    seconds = {tensors: median_seconds(PROGRAM, "diff", *sides(tensors, 2), times=3) for tensors in (1000, 10000)}
    growth = seconds[10000] / seconds[1000]
    row("10,000 weights", f"{seconds[10000]:.2f} s, {growth:.1f} times 1,000", "in proportion", growth <= 15)
    seconds[64] = median_seconds(PROGRAM, "diff", *sides(1000, 64), times=3, limits=SMALL_HEAP)
    row("1,000 weights on 64 ranks", f"{seconds[64]:.2f} s, with the heap limited to 256 MiB")
