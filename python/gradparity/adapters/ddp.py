"""DistributedDataParallel and DataParallel."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from ..capture.precision import DTYPES
from ..model.mesh import Group, wrapper_groups
from ..model.modules import Named, of_type
from ..model.parameters import Parameter
from ..patching import Patches
from ..recording.events import Events
from .interface import Adapter, Policy


class DdpAdapter(Adapter):
    axis_roles = MappingProxyType({"ddp": "data"})
    packages = ("torch.nn.parallel", "torch.distributed.algorithms", "torch.distributed.utils")

    def wrapped_child(self, module: nn.Module) -> str | None:
        # By type and not by name alone, since a model may have a child of its own that is called `module`.
        return "module" if isinstance(module, (DistributedDataParallel, nn.DataParallel)) else None

    def groups(self, modules: list[Named], specs: Sequence[Any]) -> Iterable[Group]:
        return wrapper_groups("ddp", (wrapper.process_group for wrapper in of_type(modules, DistributedDataParallel)))

    def policies(self, modules: list[Named], parameters: list[Parameter]) -> Mapping[str, Policy]:
        policies: dict[int, Policy] = {}
        for wrapper in of_type(modules, DistributedDataParallel):
            compute, reduce = (getattr(wrapper.mixed_precision, name, None) for name in ("param_dtype", "reduce_dtype"))
            hooks = " ".join(getattr(hook, "__name__", "") for hook, _ in wrapper._comm_hooks)
            reduce = next((dtype for name, dtype in DTYPES.items() if f"{name}_compress" in hooks), reduce)
            policies |= {id(tensor): Policy(compute, reduce or tensor.dtype) for tensor in wrapper.parameters()}
        return {p.name: policies[id(p.tensor)] for p in parameters if id(p.tensor) in policies}

    def attach(self, events: Events, patches: Patches) -> None:
        # A rank that has left its loop asks this in each of the others' iterations, and stands in for it.
        def still_running(original: Callable[[Join], int], join: Join) -> int:
            if ranks := original(join):
                events.ran_out_of_data()
            return ranks

        patches.wrap(Join, "_get_num_nonjoined_procs", still_running)
