"""torchao's float8 training."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .interface import Adapter, Computation

_Linear: Any = sys.modules["torchao.float8.float8_linear"].Float8Linear
_Weight: Any = sys.modules["torchao.float8.fsdp_utils"].WeightWithDynamicFloat8CastTensor


class TorchaoAdapter(Adapter):
    def wrapped_values(self, tensor: Any) -> Tensor | None:
        """A weight that FSDP gathers in float8 is kept in its own dtype."""
        return tensor._tensor if isinstance(tensor, _Weight) else None

    def precision(self, computation: Computation) -> Mapping[str, Any]:
        return {"float8": True} if any(isinstance(module, _Linear) for module, _ in computation.modules) else {}
