"""Hands sharded tensors from one run to another, in files laid out as a capture's are."""

import shutil
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from hashlib import blake2b
from pathlib import Path

import torch
from torch import Tensor

from ..capture.files import file_name, list_files
from ..capture.fold import Place, fold
from ..capture.reader import RankFile, assemble
from ..capture.writer import StepFile
from ..model import peers
from ..model.mesh import Mesh
from ..model.tensors import Part, as_real, on_host, readable

_SPARE_ROOM = 8  # times what is about to be written

Keyed = Iterator[tuple[str, Part]]
OnDifference = Callable[[str, Part, Tensor, list[RankFile]], None]  # the key, its own values, and the other run's


class TensorsOut:
    def __init__(self, folder: Path, step: int, mesh: Mesh) -> None:
        folder.mkdir(exist_ok=True)
        self._step, self._mesh = step, mesh
        self._file = StepFile(folder / file_name(step, mesh.rank), 1 << 20)

    def add(self, parts: Keyed) -> None:
        for key, part in parts:
            part = as_real(part)
            replica = not key.startswith("state") and part.layout.is_whole and not self._mesh.is_first_holder()
            if part.values.numel() and key not in self._file and not replica:
                values = on_host(part.values)
                for index, place in part.layout.blocks():
                    self._file.add(key, values[index].contiguous(), place)

    def discard(self) -> None:
        self._file.discard()

    def publish(self) -> None:
        self._file.publish({"step": self._step, "rank": self._mesh.rank})
        peers.allow_for_a_slow_rank()  # the first replica writes for all


def has_room(folder: Path, size: int) -> bool:
    return _SPARE_ROOM * size < shutil.disk_usage(folder).free


def read_step(folder: Path, step: int) -> list[RankFile]:
    return [RankFile.open(path) for (own, _), path in sorted(_files_in(folder).items()) if own == step]


def read_up_to(folder: Path, step: int) -> list[RankFile]:
    """The latest first, so that a tensor which has not changed is found in an earlier step."""
    steps = sorted({own for own, _ in _files_in(folder) if own <= step}, reverse=True)
    return [file for own in steps for file in read_step(folder, own)]


def _files_in(folder: Path) -> dict[tuple[int, int], Path]:
    return list_files(folder) if folder.exists() else {}


class Unchanged:
    """Tells the tensors that are as they were when they were last saved."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def digest(self, without: tuple[str, ...]) -> bytes:
        """Of all that were seen, but those whose keys begin so."""
        sums = [each.tolist() for key, each in self._sums.items() if not key.startswith(without)]
        return blake2b(repr(sums).encode()).digest()

    def left_out_of(self, parts: Keyed) -> Keyed:
        for key, part in parts:
            values = readable(as_real(part).values).reshape(-1)
            sums = fold(values, Place((len(values),), (0,), (len(values),))) if len(values) else values
            if key not in self._sums or not torch.equal(sums, self._sums[key]):
                self._sums[key] = sums
                yield key, part


def restore_shards(files: list[RankFile], parts: Keyed, audit: OnDifference | None = None) -> int:
    """Returns how many had a counterpart. One that has none, or of another shape, is left for the judge to name."""
    restored, whole = 0, lru_cache(1)(partial(assemble, files))  # a reshaped tensor comes in several parts
    for key, part in parts:
        part = as_real(part)
        entry = next((file.entries[key][0] for file in files if key in file.entries), None)
        if entry is not None and tuple(entry["shape"]) == part.layout.shape:
            restored += 1
            values = _cut(whole(key), part).to(part.values)
            if not torch.equal(values, part.values):
                if audit:
                    audit(key, part, values, files)
                part.values.copy_(values)
    return restored


def moved(values: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    return values.to(device, dtype if dtype and values.is_floating_point() else values.dtype, copy=True)


def _cut(whole: Tensor, part: Part) -> Tensor:
    for dim, spans in enumerate(part.layout.spans):
        pieces = [whole.narrow(dim, span.start, len(span)) for span in spans or (range(0),)]
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
    return whole if part.layout.flat is None else whole.reshape(-1)[part.layout.flat :][: part.values.numel()]
