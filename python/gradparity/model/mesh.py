"""Finds the mesh of ranks from the process groups that a model uses.

Every usual layout numbers its ranks in mixed radix, so a group is a set of digits. The places at which the groups'
digits begin and end cut the world into axes, and each rank finds the same ones without asking the others.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from types import MappingProxyType
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources

from ..errors import InputError
from ..registry import AdapterPart, active, first
from .modules import Named

TOKENS = ("data", "context")  # the roles whose ranks have their own terms of the loss

# An axis is called one of these, or that and a suffix after an underscore. Adapters add their own.
_NAMES_BY_ROLE = {
    "data": ("dp", "data", "batch", "replica", "replicate", "shard"),
    "tensor": ("tp", "mp", "tensor", "model"),
    "pipeline": ("pp", "pipe", "pipeline"),
    "context": ("cp", "context", "ulysses", "ring"),
    "expert": ("ep", "expert", "experts"),
}


class Evidence(IntEnum):
    """What tells an axis's role, weakest first."""

    NOTHING = 0
    NAME = 1
    WRAPPER = 2  # a wrapper reduces gradients over it
    CUT = 3  # a weight or the model is cut over it, and not by such a wrapper
    DECLARED = 4


@dataclass(frozen=True)
class Group:
    """The ranks that this one shares something with, and what that says about their axis."""

    ranks: Sequence[int]
    name: str
    role: str = "data"
    evidence: Evidence = Evidence.NOTHING
    named: bool = False  # by the user, and not after its wrapper
    inner: bool = False  # a weight is cut over it while it is computed with


@dataclass(frozen=True)
class Axis:
    name: str
    role: str
    size: int
    stride: int
    experts: bool = False  # its ranks hold different ones
    is_explained: bool = True  # something tells its role

    def index_of(self, position: int) -> int:
        return position // self.stride % self.size


MeshOption = DeviceMesh | Mapping[str, dist.ProcessGroup] | list[Axis] | None


class Mesh:
    """The axes of more than one rank, slowest first."""

    def __init__(self, axes: Sequence[Axis] = (), order: Sequence[int] = (0,), rank: int = 0) -> None:
        self.axes, self.rank, self.world_size = list(axes), rank, len(order)
        self._positions = {rank: position for position, rank in enumerate(order)}
        self._known: dict[dist.ProcessGroup, list[str]] = {}

    def names(self, role: str, *more: str) -> list[str]:
        return [axis.name for axis in self.axes if axis.role in (role, *more)]

    def size(self, role: str, *more: str) -> int:
        return math.prod(axis.size for axis in self.axes if axis.role in (role, *more))

    def index(self, role: str) -> int:
        """This rank's, over all axes of the role together."""
        index = 0
        for size, own in map(self.places().__getitem__, self.names(role)):
            index = index * size + own
        return index

    def is_first_holder(self) -> bool:
        """Whether this rank is the first of those that have its parameters."""
        places = self.places()
        return all(places[axis.name][1] == 0 for axis in self.axes if axis.role != "pipeline" and not axis.experts)

    def ranks_along(self, name: str) -> list[int]:
        (axis,) = (axis for axis in self.axes if axis.name == name)
        order, own = list(self._positions), self._positions[self.rank]
        return [order[own + (index - axis.index_of(own)) * axis.stride] for index in range(axis.size)]

    def recast(self, roles: Mapping[str, str]) -> None:
        self.axes = [replace(axis, role=roles.get(axis.name, axis.role)) for axis in self.axes]

    def axes_to(self, peer: int) -> list[str]:
        """Those on which another rank differs from this one."""
        own, other = self._positions[self.rank], self._positions.get(peer, 0)
        return [axis.name for axis in self.axes if axis.index_of(own) != axis.index_of(other)]

    def places(self) -> dict[str, tuple[int, int]]:
        """Each axis's size, and this rank's index on it."""
        return {axis.name: (axis.size, axis.index_of(self._positions[self.rank])) for axis in self.axes}

    def header(self) -> list[dict[str, Any]]:
        places = self.places()
        return [
            {"name": a.name, "role": a.role, "size": a.size, "index": places[a.name][1]}
            | ({"experts": True} if a.experts else {})
            for a in self.axes
        ]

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
    """`specs` are the parameters' own, for the adapters.

    An axis that nothing explains is written as a data axis, and the judge gives no verdict where the run belies that.
    """
    for name, role in roles.items():
        if role not in _NAMES_BY_ROLE:
            raise InputError(f"roles: {name!r} has the role {role!r}; give one of {', '.join(_NAMES_BY_ROLE)}")
    alone = isinstance(given, Mapping) and not given
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return Mesh()
    if isinstance(given, list):
        return Mesh(given, range(dist.get_world_size()), dist.get_rank())
    meshes = [given] if isinstance(given, DeviceMesh) else []
    meshes += (mesh for adapter in active(MeshSource) for mesh in adapter.device_meshes(specs))
    meshes += filter(
        None, (vars(named.module).get(key) for named in modules for key in ("device_mesh", "_device_mesh"))
    )
    meshes = [mesh for mesh in meshes if isinstance(mesh, DeviceMesh)]
    roots = list({id(root): root for root in map(_root_of, meshes)}.values())

    groups = _adapters_groups(modules, specs)
    if alone:
        if any(len(group.ranks) > 1 for group in groups):
            raise InputError("mesh={} records this process alone, but the model is distributed over several")
        return Mesh()
    named: list[tuple[str, Sequence[int]]] = []
    if isinstance(given, Mapping):
        named += [(name, dist.get_process_group_ranks(group)) for name, group in given.items()]
    for mesh in roots + meshes:
        named += [(name, ranks_along(mesh, dim)) for dim, name in enumerate(mesh.mesh_dim_names or ())]
    groups += [_named_group(name, ranks, roles) for name, ranks in named]

    world = dist.get_world_size()
    order = next((root.mesh.flatten().tolist() for root in roots if root.size() == world), list(range(world)))
    axes = _factorise([group for group in groups if len(group.ranks) > 1], order, roles)
    if unknown := set(roles) - {name for name, _ in named} - {axis.name for axis in axes}:
        raise InputError(f"roles names {sorted(unknown)}, but the axes are {[axis.name for axis in axes]}")
    return Mesh(axes, order, dist.get_rank())


def _root_of(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else _mesh_resources.get_root_mesh(mesh)


def ranks_along(mesh: DeviceMesh, dim: int) -> list[int]:
    # Read from the rank table, since a dimension need not have a process group.
    index: list[Any] = list(mesh.get_coordinate() or ())
    index[dim] = slice(None)
    return sorted(mesh.mesh[tuple(index)].tolist())


def role_by_name(name: str) -> str | None:
    stem = name.lower().partition("_")[0]
    own = next((role for role, names in _NAMES_BY_ROLE.items() if stem in names), None)
    return own or first(adapter.axis_roles.get(stem) for adapter in active(MeshSource))


def wrapper_groups(name: str, groups: Iterable[dist.ProcessGroup | None]) -> Iterator[Group]:
    """Those over which a wrapper reduces gradients, each once."""
    for group in dict.fromkeys(groups):
        if group is not None:
            yield Group(sorted(dist.get_process_group_ranks(group)), name, "data", Evidence.WRAPPER)


def _named_group(name: str, ranks: Sequence[int], roles: Mapping[str, str]) -> Group:
    role = roles.get(name) or role_by_name(name)
    evidence = Evidence.DECLARED if name in roles else Evidence.NAME if role else Evidence.NOTHING
    return Group(ranks, name, role or "data", evidence, named=True)


def _adapters_groups(modules: list[Named], specs: Sequence[Any]) -> list[Group]:
    groups = [group for adapter in active(MeshSource) for group in adapter.groups(modules, specs)]
    wrapped = {tuple(group.ranks) for group in groups if group.evidence is Evidence.WRAPPER}
    widest = max(map(set, wrapped), key=len, default=set[int]())

    def settled(group: Group) -> Iterator[Group]:
        if group.evidence is not Evidence.CUT or group.role != "tensor":
            yield group
        elif group.inner and set(group.ranks) <= widest:
            # Ranks with their own tokens can compute with parts of a weight only if those are experts.
            yield Group(group.ranks, "ep", "expert")
        elif tuple(group.ranks) not in wrapped and not set(group.ranks) <= widest:
            yield group

    return [each for group in groups for each in settled(group)]


def _role_of(over: list[Group]) -> tuple[str, bool]:
    """Of an axis within these groups, and whether it shards the experts."""
    best = max(over, key=lambda group: group.evidence, default=Group((), ""))
    roles = {group.role for group in over}
    if best.evidence is Evidence.DECLARED:
        roles = {best.role}
    # A wrapper reduces over ranks with other positions as it does over ranks with other rows.
    role = "context" if best.role == "data" and "context" in roles else best.role
    return "data" if role == "expert" else role, "expert" in roles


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


def _factorise(groups: list[Group], order: list[int], roles: Mapping[str, str]) -> list[Axis]:
    position_of = {rank: position for position, rank in enumerate(order)}
    irregular = "the process groups do not form a regular mesh; pass mesh=, a DeviceMesh over all ranks"
    spans: list[tuple[Group, list[tuple[int, int]]]] = []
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
        if _role_of(over)[0] == "tensor":  # which experts may borrow, but is not named for
            over.sort(key=lambda group: group.role == "expert")
        base = over[0].name if over else "dp"
        taken = {axis.name for axis in axes}
        name = next(name for i in itertools.count(1) if (name := f"{base}{i}" if i > 1 else base) not in taken)
        role, experts = _role_of([Group((), name, roles[name], Evidence.DECLARED)] if name in roles else over)
        axes.append(Axis(name, role, high // low, low, experts, name in roles or any(group.evidence for group in over)))
    return axes


class MeshSource(AdapterPart):
    """What a framework knows of the ranks and their axes."""

    axis_roles: Mapping[str, str] = MappingProxyType({})  # by the names that the framework's users give to axes

    def groups(self, modules: list[Named], specs: Sequence[Any]) -> Iterable[Group]:
        """`specs` are those that `spec` gave, of all adapters."""
        return ()

    def device_meshes(self, specs: Sequence[Any]) -> Iterable[DeviceMesh]:
        """Their names label the axes, and their order numbers the ranks."""
        return ()

    def joins_late(self, modules: list[Named]) -> bool:
        """Whether a trainer may yet start the process group."""
        return False

    def data_reduction(self, modules: list[Named]) -> str | None:
        """How the data ranks' gradients are combined: "avg" or "sum"."""
        return None
