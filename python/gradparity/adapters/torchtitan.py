"""torchtitan. Its model is made of DTensors, and it clips through `torch.nn.utils`; those adapters see to both."""

import sys
from typing import Any

from torch.optim import Optimizer

from .interface import Adapter


class TorchtitanAdapter(Adapter):
    def members(self, optimizer: Any) -> list[Optimizer] | None:
        module = sys.modules.get("torchtitan.components.optimizer")
        return list(optimizer.optimizers) if module and isinstance(optimizer, module.OptimizersContainer) else None
