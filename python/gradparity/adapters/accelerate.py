"""Hugging Face's accelerate."""

import sys

from ..model.modules import Named
from .interface import Adapter


class AccelerateAdapter(Adapter):
    def autocast(self, modules: list[Named]) -> str | None:
        return accelerate_precision(modules)


def accelerate_precision(modules: list[Named]) -> str | None:
    """The autocast that accelerate put inside the model's `forward`, where no hook sees it if that is compiled."""
    state = sys.modules.get("accelerate.state")
    if state is None or not any("_original_forward" in vars(named.module) for named in modules):
        return None
    precision: str | None = state.AcceleratorState._shared_state.get("_mixed_precision")
    return precision
