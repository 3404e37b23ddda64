"""TF32 in cuBLAS and cuDNN."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .interface import Adapter, Computation


class CudaAdapter(Adapter):
    def precision(self, computation: Computation) -> Mapping[str, Any]:
        if computation.device != "cuda":
            return {}
        backends: Any = torch.backends
        convolves = any(isinstance(module, nn.modules.conv._ConvNd) for module, _ in computation.modules)
        used = (backends.cuda.matmul.fp32_precision, convolves and backends.cudnn.conv.fp32_precision)
        return {"tf32": True} if "tf32" in used else {}


ADAPTER = CudaAdapter()
