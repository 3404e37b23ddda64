"""The lines at which a loop changes its gradients or weights in place, and clips or measures the gradients."""

import bisect
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..model.parameters import Parameter
from ..model.tensors import byte_range
from .lines import user_line
from .operators import Observer

_OPERATORS = (
    *(f"{name}_.Tensor" for name in ("mul", "div", "add", "sub")),
    *(f"_foreach_{name}_.{other}" for name in ("mul", "div") for other in ("Tensor", "Scalar")),
    *("_foreach_add_.List", "_foreach_zero_", "zero_", "copy_", "clamp_", "nan_to_num_", "masked_fill_.Scalar"),
)
NORMS = (
    *("linalg_vector_norm", "_foreach_norm.Scalar", "dot", "vdot"),
    *("pow.Tensor_Scalar", "_foreach_pow.Scalar", "sqrt", "abs"),
)
_COPIES = {"cat": "tensors", "_to_copy": "self", "clone": "self"}  # of which a loop may take the norm


class Changes:
    def __init__(self, parameters: list[Parameter]) -> None:
        self._parameters = parameters
        self._keys: dict[tuple[str, str], dict[str, None]] = {}  # by operator and line
        self._held: list[tuple[int, int, str]] | None = None  # where each tensor begins and ends in memory
        self._of_gradients = self._of_weights = False
        self._copied: set[int] = set()  # the sizes of the copies that the loop has made of gradients
        self.norm_line = self.clip_line = ""  # the first that takes a gradient's norm, and the last that clips

    def observers(self, of_gradients: bool = True, of_weights: bool = False) -> dict[str, Observer]:
        """For the time between two passes, in which the tensors stay where they are."""
        self._held, self._of_gradients, self._of_weights = None, of_gradients, of_weights
        changes: dict[str, Observer] = {name: partial(self._change, name.partition(".")[0]) for name in _OPERATORS}
        if of_weights:
            return changes
        # A norm may also be taken of a copy, or as a product.
        copies = {name: partial(self._copy, argument) for name, argument in _COPIES.items()}
        return changes | dict.fromkeys(NORMS, self._norm) | copies | {"mul.Tensor": self._square}

    def add_clip(self) -> None:
        self.clip_line = user_line()
        self._keys.setdefault(("clip", self.clip_line), {})

    @property
    def touched_gradients(self) -> bool:
        return any(key.startswith("grad/") for keys in self._keys.values() for key in keys)

    def header(self) -> list[dict[str, Any]]:
        return [{"op": op, "at": at, "keys": list(keys)} for (op, at), keys in self._keys.items() if at]

    def _norm(self, arguments: dict[str, Any]) -> None:
        if not self.norm_line and self._come_from_gradients(_tensors_in(arguments["self"])):
            self.norm_line = user_line()

    def _square(self, arguments: dict[str, Any]) -> None:
        if not self.norm_line and arguments["self"] is arguments["other"]:
            self._norm(arguments)

    def _copy(self, argument: str, arguments: dict[str, Any]) -> None:
        sources = _tensors_in(arguments[argument])
        if not self.norm_line and self._come_from_gradients(sources):
            self._copied.add(sum(each.numel() for each in sources))

    def _come_from_gradients(self, tensors: list[Tensor]) -> bool:
        return any(each.numel() in self._copied for each in tensors) or bool(self._keys_in(tensors))

    def _change(self, operator: str, arguments: dict[str, Any]) -> None:
        if keys := self._keys_in(arguments["self"]):
            self._keys.setdefault((operator, user_line()), {}).update(dict.fromkeys(keys))

    def _keys_in(self, targets: Tensor | list[Tensor]) -> list[str]:
        if self._held is None:
            tensors = [(p.raw_gradient(), f"grad/{p.name}") for p in self._parameters if self._of_gradients]
            tensors += [(p.tensor, f"updated/{p.name}") for p in self._parameters if self._of_weights]
            spans = ((byte_range(tensor), key) for tensor, key in tensors)
            self._held = sorted((span.start, span.stop, key) for span, key in spans if span)
        keys = []
        for span in filter(None, map(byte_range, _tensors_in(targets))):
            first, end = (bisect.bisect(self._held, (address,)) for address in (span.start, span.stop))
            keys += [key for _, stop, key in self._held[max(first - 1, 0) : end] if stop > span.start]
        return keys


def _tensors_in(argument: Any) -> list[Tensor]:
    """The dispatcher may pass a number where a tensor is declared."""
    return [leaf for leaf in tree_leaves(argument) if isinstance(leaf, Tensor)]
