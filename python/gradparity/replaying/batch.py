"""Joins the rows of all data ranks into one batch."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..capture.reader import RankFile, assemble, keys_of
from ..errors import InputError, say


def whole_batch(files: list[RankFile], pad: Mapping[str, float]) -> dict[str, Tensor]:
    """The rows of all data ranks, and the arguments on which they agree."""
    places: dict[tuple[int, ...], list[RankFile]] = {}
    for file in files:
        places.setdefault(file.data_place(), []).append(file)
    pieces: dict[str, list[Tensor]] = {}
    arguments: dict[str, list[Tensor]] = {}
    row_dim = 0
    for _, group in sorted(places.items()):
        keys = [(f"input/{name}", name) for name in keys_of(group, "input")]
        keys += [(f"microbatch/{rest}", rest.partition("/")[2]) for rest in keys_of(group, "microbatch")]
        if not keys:
            raise InputError(f"{group[0].path} holds no inputs; record with input/* included")
        for key, name in keys:
            row_dim = group[0].entries[key][0].get("row_dim", 0)
            pieces.setdefault(name, []).append(assemble(group, key, rows=True))
        for name in keys_of(group, "argument"):
            arguments.setdefault(name, []).append(assemble(group, f"argument/{name}"))
    batch = {name: _joined(name, parts, row_dim, pad.get(name)) for name, parts in pieces.items()}
    for name, (first, *rest) in arguments.items():
        if len(rest) + 1 == len(places) and all(torch.equal(first, other) for other in rest):
            batch[name] = first
    first_rows = [[parts[i] for parts in pieces.values() if len(parts) == len(places)] for i in range(len(places))]
    if len(places) > 1 and first_rows[0] and all(map(torch.equal, first_rows[0], first_rows[1])):
        say("two data ranks were given the same rows, which a replay cannot judge; is the loader sharded?")
    return batch


def _joined(name: str, parts: list[Tensor], row_dim: int, padding: float | None) -> Tensor:
    longest = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    padded = []
    for part in parts:
        missing = [0 if dim == row_dim else size - part.shape[dim] for dim, size in enumerate(longest)]
        if any(missing):
            if padding is None:
                raise InputError(f"the input {name} differs in length between batches; pass pad={{{name!r}: VALUE}}")
            part = nn.functional.pad(part, [side for size in reversed(missing) for side in (0, size)], value=padding)
        padded.append(part)
    return torch.cat(padded, row_dim)
