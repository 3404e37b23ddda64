"""Meshes and placements, at sizes for which no test starts ranks."""

import itertools
import math
import random
from types import SimpleNamespace

import gradparity
import pytest
import torch
from gradparity.adapters.dtensor import spec_layout
from gradparity.capture.layout import declared_layout
from gradparity.model.mesh import Group, Mesh, _factorise
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard


def held(layout, whole):
    """The local tensor that a layout's blocks describe."""
    local = torch.full(layout.extent, -1)
    for index, fields in layout.blocks():
        offset = fields.get("offset", [0] * whole.ndim)
        local[index] = whole[tuple(slice(at, at + size) for at, size in zip(offset, local[index].shape, strict=True))]
    return local


def cut(tensor, count, index, dim=0):
    parts = tensor.chunk(count, dim)
    return parts[index] if index < len(parts) else tensor.narrow(dim, 0, 0)


def layout_of(shape, sizes, place, placements):
    mesh = SimpleNamespace(size=sizes.__getitem__, get_coordinate=lambda: place)
    return spec_layout(SimpleNamespace(shape=shape, mesh=mesh, placements=placements), Mesh())


@pytest.mark.parametrize(("rows", "fsdp", "tp"), [(97, 3, 2), (5, 4, 2), (64, 8, 4), (1, 2, 2)])
def test_tp_cuts_before_fsdp(rows, fsdp, tp):
    whole = torch.arange(rows * 3).view(rows, 3)
    placements = [Replicate(), _StridedShard(0, split_factor=tp), Shard(0)]
    for i, j in itertools.product(range(fsdp), range(tp)):
        layout = layout_of(whole.shape, [2, fsdp, tp], [1, i, j], placements)
        assert torch.equal(held(layout, whole), cut(cut(whole, tp, j), fsdp, i))


def test_a_strided_shard_alone_holds_a_part_of_each_section():
    whole = torch.arange(48).view(2, 24)
    layout = layout_of(whole.shape, [2], [1], [_StridedShard(1, split_factor=3)])
    assert torch.equal(held(layout, whole), torch.cat([cut(part, 2, 1, 1) for part in whole.chunk(3, 1)], 1))


def test_fsdp_over_a_fused_weight_that_was_split_by_hand():
    whole = torch.arange(32).view(16, 2)
    local = torch.cat([cut(part, 2, 1) for part in whole.split([8, 4, 4])])
    outer = declared_layout("qkv", gradparity.Split("tp", sections=[8, 4, 4]), local.shape, {"tp": (2, 1)})
    for index in range(3):
        layout = layout_of(local.shape, [3], [index], [Shard(0)]).within(outer)
        assert layout.shape == (16, 2)
        assert torch.equal(held(layout, whole), cut(local, 3, index))


def test_a_flat_range_is_declared_and_checked():
    layout = declared_layout("w", gradparity.Block([4, 5], flat_offset=14), [6], {})
    assert list(layout.blocks()) == [((), {"shape": [4, 5], "flat_offset": 14})]
    with pytest.raises(gradparity.InputError, match="does not fit"):
        declared_layout("w", gradparity.Block([4, 5], flat_offset=15), [6], {})
    with pytest.raises(gradparity.InputError, match=r"the axes are \['dp'\]"):
        declared_layout("w", gradparity.Split("tp"), [6], {"dp": (2, 0)})


@pytest.mark.parametrize("seed", range(20))
def test_every_rank_finds_the_same_axes(seed):
    """One axis has no group, and one group spans two axes."""
    rng = random.Random(seed)
    sizes = [rng.choice([2, 3, 4]) for _ in range(4)]
    order = rng.sample(range(math.prod(sizes)), math.prod(sizes))
    grid = torch.tensor(order).view(sizes)
    known = rng.sample(range(4), 3)
    for place in rng.sample(list(itertools.product(*map(range, sizes))), 5):
        groups = []
        for dims in [*([dim] for dim in known), known[:2]]:
            ranks = grid[tuple(slice(None) if dim in dims else at for dim, at in enumerate(place))]
            groups.append(Group(ranks.flatten().tolist(), "+".join(map(str, dims))))
        mesh = Mesh(_factorise(groups, order, {}), order, grid[place].item())
        names = [str(dim) if dim in known else "dp" for dim in range(4)]
        assert mesh.places() == dict(zip(names, zip(sizes, place, strict=True), strict=True))


def test_groups_that_form_no_mesh_are_refused():
    with pytest.raises(gradparity.InputError, match="regular mesh"):
        _factorise([Group([0, 1, 3], "odd")], list(range(6)), {})
