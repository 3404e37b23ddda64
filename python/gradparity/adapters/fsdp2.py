"""`fully_shard`. Its shards are DTensors, which that adapter places."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor import DTensor, Replicate

from ..model.mesh import Evidence, Group, ranks_along, wrapper_groups
from ..model.modules import Named, join
from ..model.parameters import Claim, Parameter
from ..model.tensors import Part
from ..patching import Patches
from ..recording.events import Events
from .interface import Adapter, Policy


class GatheredParameter(Parameter):
    """A parameter whose forward pass uses a gathered copy, which is made when its module first runs."""

    def __init__(self, name: str, owner: str, tensor: Tensor, unit: Any, group: Any) -> None:
        super().__init__(name, owner, tensor, unit)
        self._group = group

    @property
    def has_one_copy(self) -> bool:
        return self.unit.sharded_state.name == "SHARDED" and self._group._all_gather_result is None

    def leaf(self) -> Tensor | None:
        return getattr(self.unit, "_unsharded_param", None)

    def contribution(self, gradient: Tensor) -> Part:
        """Under `spmd_types` the gathered copy and its gradient are plain tensors, though a tensor axis cuts them."""
        if getattr(self.unit, "is_spmd_types", False):
            spec, of_data = self.unit._unsharded_dtensor_spec, getattr(self.unit, "_dp_dim_indices", ())
            placements = [
                Replicate() if dim in of_data else how for dim, how in enumerate(self.unit._spmd_grad_placements)
            ]
            gradient = DTensor.from_local(
                gradient.detach(), spec.mesh, placements, shape=spec.shape, stride=spec.stride
            )
        return super().contribution(gradient)


class Fsdp2Adapter(Adapter):
    packages = ("torch.distributed.fsdp",)

    def is_mixed_in(self, kind: type) -> bool:
        return issubclass(kind, FSDPModule)

    def claims(self, modules: list[Named]) -> Iterator[Claim]:
        units: dict[tuple[int, str], Any] = {}
        groups = {id(unit): group for group in _groups(modules) for unit in group.fsdp_params}
        for unit in _units(modules):
            info = unit._module_info
            holders = zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True)
            units |= {(id(module), label): unit for module, label in holders}
        for named in modules:
            for label, held in named.module._parameters.items():
                unit = units.get((id(named.module), label))
                if unit is not None and held is not None:
                    tensor = held if unit.sharded_state.name == "SHARDED" else unit.sharded_param
                    name = join(named.name, label)
                    yield Claim(
                        named.module, label, GatheredParameter(name, named.name, tensor, unit, groups[id(unit)])
                    )

    def groups(self, modules: list[Named], specs: Sequence[Any]) -> Iterable[Group]:
        meshes = [group.mesh_info for group in _groups(modules)]
        for name, attribute in (("fsdp", "shard_process_group"), ("replicate", "replicate_process_group")):
            yield from wrapper_groups(name, [getattr(mesh, attribute, None) for mesh in meshes])
        # What a gathered weight is still cut over.
        inner = [spec for unit in _units(modules) if (spec := getattr(unit, "_unsharded_dtensor_spec", None))]
        cuts = {(id(s.mesh), dim): s.mesh for s in inner for dim, how in enumerate(s.placements) if how.is_shard()}
        for (_, dim), mesh in cuts.items():
            yield Group(ranks_along(mesh, dim), "tp", "tensor", Evidence.CUT, inner=True)

    def data_reduction(self, modules: list[Named]) -> str | None:
        groups = _groups(modules)
        return "sum" if groups and all(group.gradient_divide_factor == 1 for group in groups) else None

    def policies(self, modules: list[Named], parameters: list[Parameter]) -> Mapping[str, Policy]:
        by_unit = {id(unit): unit.mp_policy for unit in _units(modules)}
        return {
            p.name: Policy(policy.param_dtype, policy.reduce_dtype or policy.param_dtype or p.tensor.dtype)
            for p in parameters
            if (policy := by_unit.get(id(p.unit)))
        }

    def attach(self, events: Events, patches: Patches) -> None:
        def reduce(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with events.reducing(args[0]):
                return original(*args, **kwargs)

        patches.wrap(_fsdp_param_group, "foreach_reduce", reduce)


def fsdp2_groups(module: nn.Module) -> list[Any]:
    """The parameter groups that `fully_shard` made for this module."""
    if not isinstance(module, FSDPModule):
        return []
    state: Any = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _groups(modules: list[Named]) -> list[Any]:
    return [group for named in modules for group in fsdp2_groups(named.module)]


def _units(modules: list[Named]) -> list[Any]:
    return [unit for group in _groups(modules) for unit in group.fsdp_params]
