"""Whatever follows Megatron, and accumulates gradients into `main_grad` and leaves `grad` empty."""

from torch import Tensor

from ..model.parameters import Parameter
from .interface import Adapter


class MegatronAdapter(Adapter):
    def gradient(self, parameter: Parameter) -> Tensor | None:
        return getattr(parameter.tensor, "main_grad", None)
