"""A rank's share of a model: its modules, its parameters, and the mesh that they lie on."""

from collections.abc import Callable, Mapping

from torch import nn

from ..errors import InputError
from .mesh import MeshOption, find_mesh
from .modules import Named, walk
from .parameters import Parameter, Placement, are_hidden, find_parameters


class ShardedModel:
    def __init__(
        self,
        root: nn.Module,
        mesh: MeshOption,
        roles: Mapping[str, str],
        placement: Placement | None = None,
        rename: Callable[[list[Named], list[Parameter]], list[Named]] | None = None,
    ) -> None:
        """`rename` gives the parameters another run's names, and returns the modules under that run's."""
        self._rename = rename
        self.root, self._given_mesh, self._given_roles, self._placement = root, mesh, roles, placement
        self.roles: dict[str, str] | None = None  # of axes, as the first forward pass showed them
        self.cuts_rows: bool | None = None  # over a tensor axis, as that pass showed too
        self.parameters: list[Parameter] = []
        self.discover()

    def discover(self) -> None:
        """Call it before each step, since a trainer may shard the model after the recording has begun."""
        modules = walk(self.root)
        parameters = find_parameters(modules)
        modules = self._rename(modules, parameters) if self._rename else modules
        if self.parameters and are_hidden(self.parameters, parameters):
            return
        self.modules, self.parameters = modules, parameters
        specs = [p.spec for p in parameters if p.spec is not None]
        self.mesh = find_mesh(modules, specs, self._given_mesh, self._given_roles)
        self.mesh.recast(self.roles or {})
        for parameter in parameters:
            if nn.parameter.is_lazy(parameter.tensor):
                raise InputError(f"{parameter.name} is not initialised yet; run one forward pass before recording")
            parameter.place(self.mesh, self._placement)
