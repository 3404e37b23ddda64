"""Finds the mesh of ranks from the process groups that a model uses.

Every usual layout numbers its ranks in mixed radix, so a group is a set of digits. The places at which the groups'
digits begin and end cut the world into axes, and each rank finds the same ones without asking the others.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel

from .errors import InputError
from .modules import Named, fsdp2_groups

MeshOption = DeviceMesh | Mapping[str, dist.ProcessGroup] | None

_ROLES_BY_NAME = {
    "data": r"(dp|ddp|fsdp|hsdp|data|batch|replica|replicate|shard)(_.*)?",
    "tensor": r"(tp|mp|tensor|model)(_.*)?",
    "pipeline": r"(pp|pipe|pipeline)(_.*)?",
    "context": r"(cp|context|ulysses|ring)(_.*)?",
    "expert": r"(ep|expert|experts)(_.*)?",
}


class _Evidence(IntEnum):
    """What tells an axis's role, weakest first."""

    NOTHING = 0
    NAME = 1
    WRAPPER = 2  # DDP or FSDP reduces over it
    CUT = 3  # a weight is cut over it, and not by FSDP
    DECLARED = 4


@dataclass(frozen=True)
class _Group:
    ranks: Sequence[int]
    name: str
    role: str = "data"
    evidence: _Evidence = _Evidence.NOTHING
    named: bool = False  # by the user, and not after its wrapper


@dataclass(frozen=True)
class Axis:
    name: str
    role: str
    size: int
    stride: int

    def index_of(self, position: int) -> int:
        return position // self.stride % self.size


class Mesh:
    """The axes of more than one rank, slowest first."""

    def __init__(self, axes: Sequence[Axis] = (), order: Sequence[int] = (0,), rank: int = 0) -> None:
        self.axes, self.rank, self.world_size = list(axes), rank, len(order)
        self._positions = {rank: position for position, rank in enumerate(order)}
        self._known: dict[dist.ProcessGroup, list[str]] = {}

    def names(self, role: str) -> list[str]:
        return [axis.name for axis in self.axes if axis.role == role]

    def size(self, role: str) -> int:
        return math.prod(axis.size for axis in self.axes if axis.role == role)

    def places(self) -> dict[str, tuple[int, int]]:
        """Each axis's size, and this rank's index on it."""
        return {axis.name: (axis.size, axis.index_of(self._positions[self.rank])) for axis in self.axes}

    def header(self) -> list[dict[str, Any]]:
        places = self.places()
        return [{"name": a.name, "role": a.role, "size": a.size, "index": places[a.name][1]} for a in self.axes]

    def describe(self) -> str:
        return ",".join(f"{axis.name}={axis.size}" for axis in self.axes) or "single"

    def axes_of(self, group: dist.ProcessGroup) -> list[str]:
        """The axes that a group spans, or none if it is not made of whole axes."""
        if group not in self._known:
            positions = [self._positions.get(rank, 0) for rank in dist.get_process_group_ranks(group)]
            spanned = [axis for axis in self.axes if len(set(map(axis.index_of, positions))) > 1]
            whole = math.prod(axis.size for axis in spanned) == len(positions)
            self._known[group] = [axis.name for axis in spanned] if whole else []
        return self._known[group]


def find_mesh(modules: list[Named], specs: Sequence[Any], given: MeshOption, roles: Mapping[str, str]) -> Mesh:
    """`specs` are the DTensor specs of the parameters. An axis that nothing explains is a data axis."""
    alone = isinstance(given, Mapping) and not given
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return Mesh()
    meshes = [given] if isinstance(given, DeviceMesh) else []
    meshes += {id(spec.mesh): spec.mesh for spec in specs}.values()
    meshes += filter(
        None, (vars(named.module).get(key) for named in modules for key in ("device_mesh", "_device_mesh"))
    )
    meshes = [mesh for mesh in meshes if isinstance(mesh, DeviceMesh)]
    roots = list({id(root): root for root in (mesh._get_root_mesh() for mesh in meshes)}.values())

    groups = list(_wrapper_groups(modules))
    groups += _cut_groups(specs, {tuple(group.ranks) for group in groups})
    if alone:
        if any(len(group.ranks) > 1 for group in groups):
            raise InputError("mesh={} records this process alone, but the model is distributed over several")
        return Mesh()
    named: list[tuple[str, Sequence[int]]] = []
    if isinstance(given, Mapping):
        named += [(name, dist.get_process_group_ranks(group)) for name, group in given.items()]
    for mesh in roots + meshes:
        named += [(name, _ranks(mesh, dim)) for dim, name in enumerate(mesh.mesh_dim_names or ())]
    groups += [_named_group(name, ranks, roles) for name, ranks in named]

    world = dist.get_world_size()
    order = next((root.mesh.flatten().tolist() for root in roots if root.size() == world), list(range(world)))
    axes = _factorise([group for group in groups if len(group.ranks) > 1], order, roles)
    if unknown := set(roles) - {name for name, _ in named} - {axis.name for axis in axes}:
        raise InputError(f"roles names {sorted(unknown)}, but the axes are {[axis.name for axis in axes]}")
    for axis in axes:
        _check_role(axis.name, axis.role)
    return Mesh(axes, order, dist.get_rank())


def _check_role(name: str, role: str) -> None:
    if role not in ("data", "tensor"):
        raise InputError(
            f"the mesh axis {name!r} is for {role} parallelism, which is not supported yet; record with that axis "
            f"at size 1, or if it is something else pass roles={{{name!r}: 'data'}} or 'tensor'"
        )


def _ranks(mesh: DeviceMesh, dim: int) -> list[int]:
    # Read from the rank table, since a dimension need not have a process group.
    index: list[Any] = list(mesh.get_coordinate() or ())
    index[dim] = slice(None)
    return sorted(mesh.mesh[tuple(index)].tolist())


def _role_by_name(name: str) -> str | None:
    return next((role for role, pattern in _ROLES_BY_NAME.items() if re.fullmatch(pattern, name.lower())), None)


def _named_group(name: str, ranks: Sequence[int], roles: Mapping[str, str]) -> _Group:
    role = roles.get(name) or _role_by_name(name)
    if role and len(ranks) > 1:
        _check_role(name, role)
    evidence = _Evidence.DECLARED if name in roles else _Evidence.NAME if role else _Evidence.NOTHING
    return _Group(ranks, name, role or "data", evidence, named=True)


def _wrapper_groups(modules: list[Named]) -> Iterator[_Group]:
    found: dict[dist.ProcessGroup | None, str] = {}
    for named in modules:
        module = named.module
        if isinstance(module, nn.parallel.DistributedDataParallel):
            found.setdefault(module.process_group, "ddp")
        elif isinstance(module, FullyShardedDataParallel):
            found[module.process_group] = "fsdp"
            found.setdefault(getattr(module, "_inter_node_pg", None), "replicate")
        for group in fsdp2_groups(module):
            found[getattr(group.mesh_info, "shard_process_group", None)] = "fsdp"
            found.setdefault(getattr(group.mesh_info, "replicate_process_group", None), "replicate")
    for group, name in found.items():
        if group is not None:
            yield _Group(sorted(dist.get_process_group_ranks(group)), name, "data", _Evidence.WRAPPER)


def _cut_groups(specs: Sequence[Any], wrapped: set[tuple[int, ...]]) -> Iterator[_Group]:
    cuts = {
        (id(spec.mesh), dim): spec.mesh
        for spec in specs
        for dim, placement in enumerate(spec.placements)
        if not placement.is_replicate()
    }
    for (_, dim), mesh in cuts.items():
        ranks = _ranks(mesh, dim)
        name = mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else "tp"
        if tuple(ranks) not in wrapped and _role_by_name(name) != "data":
            yield _Group(ranks, "tp", "tensor", _Evidence.CUT)


def _digits(positions: list[int]) -> list[tuple[int, int]] | None:
    """The pairs of stride and stride x size that generate these positions, if there are such."""
    offsets = [position - positions[0] for position in positions]
    digits = []
    while len(offsets) > 1:
        stride = offsets[1]
        size = next((i for i, offset in enumerate(offsets) if offset != i * stride), len(offsets))
        rest = offsets[::size]
        if offsets != [base + i * stride for base in rest for i in range(size)] or positions[0] // stride % size:
            return None
        digits.append((stride, stride * size))
        offsets = rest
    return digits


def _factorise(groups: list[_Group], order: list[int], roles: Mapping[str, str]) -> list[Axis]:
    position_of = {rank: position for position, rank in enumerate(order)}
    irregular = "the process groups do not form a regular mesh; pass mesh=, a DeviceMesh over all ranks"
    spans: list[tuple[_Group, list[tuple[int, int]]]] = []
    for group in groups:
        digits = _digits(sorted(position_of[rank] for rank in group.ranks))
        if digits is None:
            raise InputError(f"{irregular} ({group.name} has ranks {list(group.ranks)})")
        spans.append((group, digits))
    cuts = sorted({1, len(order), *(cut for _, digits in spans for digit in digits for cut in digit)})
    axes: list[Axis] = []
    for low, high in reversed(list(itertools.pairwise(cuts))):
        if high % low:
            raise InputError(irregular)
        over = [group for group, digits in spans if any(start <= low and high <= end for start, end in digits)]
        # The smallest group says most about this axis: a larger one only includes it.
        over.sort(key=lambda group: (len(group.ranks), not group.named))
        role = max(over, key=lambda group: group.evidence).role if over else "data"
        base = over[0].name if over else "dp"
        taken = {axis.name for axis in axes}
        name = next(name for i in itertools.count(1) if (name := f"{base}{i}" if i > 1 else base) not in taken)
        axes.append(Axis(name, roles.get(name, role), high // low, low))
    return axes
