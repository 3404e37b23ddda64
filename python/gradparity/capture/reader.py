"""Reads whole tensors back from a capture, for a replay. Judging is the C++ program's job."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .files import list_files, read_header
from .precision import DTYPES_BY_STORED_NAME


@dataclass
class RankFile:
    path: Path
    header: dict[str, Any]
    entries: dict[str, list[dict[str, Any]]]
    _table: dict[str, Any]
    _start: int

    @staticmethod
    def open(path: Path) -> "RankFile":
        header, table, start = read_header(path)
        entries: dict[str, list[dict[str, Any]]] = {}
        for entry in header["tensors"]:
            if not entry.get("absent"):
                entries.setdefault(entry["key"], []).append(entry)
        return RankFile(path, header, entries, table, start)

    def data_place(self) -> tuple[int, ...]:
        return tuple(axis["index"] for axis in self.header["mesh"] if axis["role"] == "data")

    def dtype_of(self, key: str) -> torch.dtype:
        return DTYPES_BY_STORED_NAME[self._table[self.entries[key][0].get("data", key)]["dtype"]]

    def load(self, entry: dict[str, Any]) -> Tensor:
        stored = self._table[entry.get("data", entry["key"])]
        begin, end = stored["data_offsets"]
        if not 0 <= begin <= end <= self.path.stat().st_size - self._start:
            raise InputError(f"{self.path} is cut short inside {entry['key']}; record it again")
        if begin == end:
            return torch.empty(stored["shape"], dtype=DTYPES_BY_STORED_NAME[stored["dtype"]], device="cpu")
        data = bytearray(end - begin)
        with self.path.open("rb") as file:
            file.seek(self._start + begin)
            file.readinto(data)
        return torch.frombuffer(data, dtype=DTYPES_BY_STORED_NAME[stored["dtype"]]).view(stored["shape"])


def lacks_weights(header: dict[str, Any]) -> bool:
    """Whether it has sketches in their place."""
    return any("sketch" in entry and entry["key"].startswith("param/") for entry in header["tensors"])


def read_steps(folder: Path) -> Iterator[list[RankFile]]:
    """Each step's files, by rank."""
    files = list_files(folder) if folder.is_dir() else {}
    if not files:
        raise InputError(f"{folder} holds no capture")
    runs = set()
    for step in sorted({step for step, _ in files}):
        ranks = [RankFile.open(files[key]) for key in sorted(files) if key[0] == step]
        if lacks_weights(ranks[0].header):
            raise InputError(
                f"{ranks[0].path} holds sketches, and a replay needs the weights themselves; "
                "record without sketch=True, or judge it alone with `gradparity inspect`"
            )
        world = ranks[0].header["world_size"]
        if len(ranks) != world:
            raise InputError(f"{folder} has {len(ranks)} of the {world} files of step {step}; copy every rank's there")
        runs |= {file.header.get("run") for file in ranks}
        if len(runs) > 1:
            raise InputError(f"{folder} mixes the files of several runs; record into an empty folder")
        yield ranks


def keys_of(files: list[RankFile], kind: str) -> list[str]:
    """The names under one kind of key."""
    keys = (key for file in files for key in file.entries if key.startswith(f"{kind}/"))
    return list(dict.fromkeys(key.removeprefix(f"{kind}/") for key in keys))


def assemble(files: list[RankFile], key: str, rows: bool = False) -> Tensor:
    """The whole tensor. Of replicas it takes the lowest rank's. With `rows`, the files share one place in the batch."""
    whole: Tensor | None = None
    filled, seen = 0, set()
    for file in files:
        for entry in file.entries.get(key, ()):
            shape, offset = list(entry["shape"]), list(entry.get("offset") or [0] * len(entry["shape"]))
            place = (tuple(offset), entry.get("flat_offset"))
            if entry.get("partial"):
                raise InputError(f"{file.path}: {key} is a partial value, which a replay cannot start from")
            if place in seen:
                continue
            values = file.load(entry)
            if values.numel():
                seen.add(place)
            if rows:
                dim = entry.get("row_dim", 0)
                shape[dim], offset[dim] = values.shape[dim], 0
            if whole is None:
                whole = values.new_empty(shape)
            flat = entry.get("flat_offset")
            extent = values.shape if flat is None else entry.get("extent", shape)
            box = whole[tuple(slice(start, start + size) for start, size in zip(offset, extent, strict=True))]
            if flat is None:
                box.copy_(values)
            else:
                flattened = box.reshape(-1)  # a copy, unless the box is contiguous
                flattened[flat : flat + values.numel()] = values
                if flattened.data_ptr() != box.data_ptr():
                    box.copy_(flattened.view(box.shape))
            filled += values.numel()
    if whole is None or filled < math.prod(whole.shape):
        raise InputError(f"{files[0].path.parent} does not hold all of {key}")
    return whole
