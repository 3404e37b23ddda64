"""The stages of a pipeline that one rank holds."""

from collections.abc import Callable, Sequence

from torch import nn

from ..patching import Patches
from ..registry import AdapterPart, active, first
from .mesh import Mesh
from .modules import Stages, wrappers


def as_one_model(parts: Sequence[nn.Module]) -> nn.Module:
    return parts[0] if len(parts) == 1 else Stages(parts)


def stage_of(part: nn.Module, model: nn.Module, mesh: Mesh) -> int:
    """Its place in the order of execution. Unless a framework says more, stages go round the ranks."""
    known = first(adapter.stage_of(module) for module in wrappers(part) for adapter in active(Trainer))
    if known is not None:
        return known
    parts = list(model.children()) if isinstance(model, Stages) else []
    lap = next((index for index, own in enumerate(parts) if part in wrappers(own)), 0)
    return lap * mesh.size("pipeline") + mesh.index("pipeline")


class Trainer(AdapterPart):
    """How a framework calls the model, or its stages."""

    def stage_of(self, module: nn.Module) -> int | None:
        """If the module is a stage of a pipeline, its place in the order of execution."""
        return None

    def stages_beside(self, called: nn.Module) -> list[nn.Module] | None:
        """For the launcher: all of this rank's stages, if the module that was called first is one."""
        return None

    def find_model(self, found: Callable[[nn.Module], None], patches: Patches) -> None:
        """For the launcher, if a trainer does not begin its step by calling the model: calls `found` just before."""
