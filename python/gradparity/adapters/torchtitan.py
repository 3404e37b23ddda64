"""torchtitan. Its model is made of DTensors, and it clips through `torch.nn.utils`; those adapters see to both."""

from typing import Any

from torch.optim import Optimizer

from .interface import Adapter


class TorchtitanAdapter(Adapter):
    def members(self, optimizer: Any) -> list[Optimizer] | None:
        kinds = type(optimizer).__mro__  # the container's module differs from release to release
        is_container = any(
            k.__name__ == "OptimizersContainer" and k.__module__.startswith("torchtitan.") for k in kinds
        )
        return list(getattr(optimizer, "optimizers", ())) if is_container else None
