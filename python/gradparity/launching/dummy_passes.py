"""Sees a loop throw away the gradients of a pass, as one does that measures memory or skips a bad batch."""

from torch import Tensor

from ..model.masters import MasteredParameter
from ..model.parameters import Parameter
from ..model.tensors import local_of


class Witness:
    """Made after a backward pass: one parameter to which that gave a gradient."""

    def __init__(self, parameters: list[Parameter]) -> None:
        plain = (parameter for parameter in parameters if not isinstance(parameter, MasteredParameter))
        self._parameter = next(filter(has_gradient, plain), None)

    def has_lost_its_gradient(self) -> bool:
        return self._parameter is not None and not has_gradient(self._parameter)


def has_gradient(parameter: Parameter) -> bool:
    gradient: Tensor | None = parameter.raw_gradient()
    return gradient is not None and (gradient.is_sparse or bool(local_of(gradient).any()))
