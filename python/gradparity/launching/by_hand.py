"""Infers the layout of a job that no framework shards, from what its ranks hold and from the whole model's shapes.

A layout is JSON: `axes`, the slowest first; `splits`, by the parameter's name; and `whole`, the keys of the modules'
outputs that every rank of the tensor axis has all of.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..capture.files import list_files
from ..capture.layout import Block, Split
from ..capture.reader import RankFile, assemble
from ..model.mesh import Axis
from ..model.parameters import Parameter, Placement
from ..pins.saved_inputs import SavedInputs, read_saved_inputs
from ..pins.tensor_files import read_step
from .names import shapes_in

Shapes = dict[str, list[int]]
_NAMES = {"data": "dp", "tensor": "tp", "pipeline": "pp"}
_MOST_SECTIONS = 4
_OF_MODULES = ("activation", "activation_grad", "input_grad")


def axes_in(layout: dict[str, Any] | None) -> list[Axis] | None:
    return [Axis(**axis) for axis in layout["axes"]] if layout else None


def placement_in(layout: dict[str, Any] | None) -> Placement | None:
    splits = {name: Split(**split) for name, split in layout["splits"].items()} if layout else {}
    whole = set(layout["whole"]) if layout else set()
    return (lambda name, local: Block(local.shape) if name in whole else splits.get(name)) if splits else None


def wrapper_prefix(job: set[str], own: list[str]) -> str:
    """Of the job's names, where its model is inside a wrapper of the script's own, which one process does without."""
    prefixes = ["", *(name.removesuffix(own[0]) for name in sorted(job) if name.endswith(f".{own[0]}"))]
    return next((prefix for prefix in prefixes if job.issuperset(prefix + name for name in own)), "")


def infer_layout(capture: Path, pins: Path, parameters: list[Parameter]) -> dict[str, Any] | None:
    """None unless the job's ranks hold parts of the model, in a way that fits one layout."""
    files = read_step(capture, min(step for step, _ in list_files(capture)))
    held = [shapes_in([file.header]) for file in files]
    prefix = wrapper_prefix({name for shapes in held for name in shapes}, [p.name for p in parameters])
    own = {prefix + parameter.name: parameter.value().values for parameter in parameters}
    whole = {name: list(values.shape) for name, values in own.items()}
    cuts = _cuts(held, whole)
    counts = {count for _, count in (cuts or {}).values()}
    if cuts is None or len(counts) > 1:
        return None
    sizes = {"tensor": max(counts, default=1), "pipeline": len({frozenset(shapes) for shapes in held})}
    saved = read_saved_inputs(pins)
    fitting = [axes for axes in _meshes(saved[0].axes, sizes) if _fits(axes, held)]
    if not fitting:
        return None
    axes = max(fitting, key=lambda axes: _count_alike(axes, saved))
    axis = next((axis for axis in axes if axis.role == "tensor"), None)
    layout: dict[str, Any] = {"axes": [asdict(axis) for axis in axes], "splits": {}, "whole": []}
    if axis:
        for name, (dim, _) in cuts.items():
            layout["splits"][name] = asdict(_split_of(own[name], _first_shard(name, files), axis, dim))
        layout["whole"] = _whole_outputs(files, axis)
    return layout


def _cuts(held: list[Shapes], whole: Shapes) -> dict[str, tuple[int, int]] | None:
    """For each weight that is cut, the dimension and the number of equal parts. None if one fits no such cut."""
    cuts: dict[str, tuple[int, int]] = {}
    for name, shape in (item for shapes in held for item in shapes.items()):
        if len(whole.get(name, ())) != len(shape):
            return None
        dims = [dim for dim, size in enumerate(shape) if size != whole[name][dim]]
        if len(dims) > 1 or any(not shape[dim] or whole[name][dim] % shape[dim] for dim in dims):
            return None
        for dim in dims:
            cuts[name] = dim, whole[name][dim] // shape[dim]
    return cuts


def _meshes(known: list[Axis], sizes: dict[str, int]) -> Iterator[list[Axis]]:
    """Every way to cut one unexplained axis into those that are missing, the usual order first."""
    for place, axis in enumerate(known):
        missing = {role: size for role, size in sizes.items() if size > 1 and all(a.role != role for a in known)}
        if axis.is_explained or not missing or axis.size % math.prod(missing.values()):
            continue
        parts = {"data": axis.size // math.prod(missing.values())} | dict(sorted(missing.items()))
        for order in itertools.permutations(role for role, size in parts.items() if size > 1):
            new = [
                Axis(_NAMES[role], role, parts[role], axis.stride * math.prod(parts[r] for r in order[index + 1 :]))
                for index, role in enumerate(order)
            ]
            taken = {other.name for other in known if other is not axis}
            new = [replace(each, name=each.name + "_by_hand") if each.name in taken else each for each in new]
            yield [*known[:place], *new, *known[place + 1 :]]


def _neighbours(axis: Axis, ranks: int) -> Iterator[tuple[int, int]]:
    return ((rank - axis.stride, rank) for rank in range(ranks) if axis.index_of(rank))


def _fits(axes: list[Axis], held: list[Shapes]) -> bool:
    """Stages hold other weights than their neighbours, and no other axis's ranks do."""
    return all(
        (held[a].keys() != held[b].keys()) == (axis.role == "pipeline")
        for axis in axes
        for a, b in _neighbours(axis, len(held))
    )


def _count_alike(axes: list[Axis], saved: list[SavedInputs]) -> int:
    """The pairs of ranks on a tensor axis whose first forward passes got the same inputs."""
    inputs = [next(iter(each.forwards.values()))[0].inputs if each.forwards else {} for each in saved]
    pairs = (pair for axis in axes if axis.role == "tensor" for pair in _neighbours(axis, len(saved)))
    return sum(all(own.equal(inputs[b].get(name, own[:0])) for name, own in inputs[a].items()) for a, b in pairs)


def _whole_outputs(files: list[RankFile], axis: Axis) -> list[str]:
    """Those that are the same along the axis, and whose gradients are too. Others may be parts or terms of a sum."""
    alike: dict[str, bool] = {}  # by the module
    for own, other in ((files[a], files[b]) for a, b in _neighbours(axis, len(files))):
        for key in own.entries:
            kind, _, name = key.partition("/")
            if kind in _OF_MODULES:
                mine, theirs = ([file.load(entry) for entry in file.entries.get(key, ())] for file in (own, other))
                alike[name] = alike.get(name, True) and len(mine) == len(theirs) and all(map(torch.equal, mine, theirs))
    return [f"{kind}/{name}" for name in alike if alike[name] for kind in _OF_MODULES]


def _first_shard(name: str, files: list[RankFile]) -> Tensor | None:
    key = f"param/{name}"
    file = next(file for file in files if key in file.entries)
    return None if "sketch" in file.entries[key][0] else assemble([file], key)


def _split_of(whole: Tensor, shard: Tensor | None, axis: Axis, dim: int) -> Split:
    """A fused weight's sections show where the job was cut from the same values as the reference has."""
    size = whole.shape[dim]
    if shard is None or shard.equal(whole.chunk(axis.size, dim)[0].to(shard)):
        return Split(axis.name, dim)
    for count in (count for count in range(2, _MOST_SECTIONS + 1) if size % (count * axis.size) == 0):
        first = torch.cat([section.chunk(axis.size, dim)[0] for section in whole.chunk(count, dim)], dim)
        if shard.equal(first.to(shard)):
            return Split(axis.name, dim, [size // count] * count)
    return Split(axis.name, dim)
