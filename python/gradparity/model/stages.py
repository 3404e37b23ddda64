"""The stages of a pipeline that one rank holds."""

from collections.abc import Sequence

from torch import nn

from ..adapters.registry import active, first
from .mesh import Mesh
from .modules import Stages, wrappers


def as_one_model(parts: Sequence[nn.Module]) -> nn.Module:
    return parts[0] if len(parts) == 1 else Stages(parts)


def stage_of(part: nn.Module, model: nn.Module, mesh: Mesh) -> int:
    """Its place in the order of execution. Unless a framework says more, stages go round the ranks."""
    known = first(adapter.stage_of(module) for module in wrappers(part) for adapter in active())
    if known is not None:
        return known
    parts = list(model.children()) if isinstance(model, Stages) else []
    lap = next((index for index, own in enumerate(parts) if part in wrappers(own)), 0)
    return lap * mesh.size("pipeline") + mesh.index("pipeline")
