"""Whether a joined step's loss would be the job's to fp32's precision, if the model gave the job's bits.

In 16 bits a joined batch rounds otherwise, which hides a few percent in the gradients. The loss's value then shows
far more sharply whether it depends on how the batch was split.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ..pins.loss_watch import Key
from ..recording.graph import kind_of, nodes_behind
from .groups import Piece

# Autograd's names for what moves values and rounds none.
_MOVES = {"View", "UnsafeView", "ReshapeAlias", "Clone", "Alias", "Squeeze", "Unsqueeze", "Transpose", "Permute"}
_MOVES |= {"Slice", "Select", "Split", "SplitWithSizes", "Unbind", "Index", "Gather"}
_MOST_SORTED = 1 << 20


class WideLoss:
    """Of one step."""

    def __init__(self) -> None:
        self._is_wide: list[bool] = []  # by microbatch
        self._inputs: dict[Key, list[Tensor]] = defaultdict(list)

    def add_input(self, key: Key, tensor: Tensor) -> None:
        """Other real numbers, such as a teacher's outputs, may have been rounded otherwise than the job's."""
        if not tensor.is_floating_point():
            return
        if tensor.numel() > _MOST_SORTED or tensor.layout != torch.strided or tensor.is_nested:
            self._is_wide.append(False)
        else:
            self._inputs[key].append(tensor.detach().to("cpu", copy=True))

    def add_loss(self, root: Tensor, outputs: list[Tensor]) -> None:
        """The judge sees one output of the model, so the loss may read no other."""
        nodes = nodes_behind([root], lambda node: node is outputs[0].grad_fn)
        self._is_wide.append(len(outputs) == 1 and outputs[0].ndim > 0 and all(map(_rounds_finely, nodes)))

    def holds_for(self, pieces: list[Piece]) -> bool:
        def theirs(key: Key) -> list[Tensor]:
            return [copy.values for piece in pieces if (copy := piece.saved.loss_inputs.get(key))]

        return (
            bool(self._is_wide)
            and all(self._is_wide)
            and all(theirs(key) and _values_of(own).equal(_values_of(theirs(key))) for key, own in self._inputs.items())
        )


def _rounds_finely(node: torch.autograd.graph.Node) -> bool:
    if hasattr(node, "variable") or hasattr(node, "_forward_cls"):  # a weight, or code that cannot be seen
        return False
    return kind_of(node) in _MOVES or all(made.dtype.itemsize >= 4 for made in node._input_metadata)


def _values_of(tensors: Iterable[Tensor]) -> Tensor:
    """Whatever the order of the rows, and whether the ranks split a tensor or share it."""
    values: Tensor = torch.cat([tensor.flatten().double() for tensor in tensors]).unique()
    return values
