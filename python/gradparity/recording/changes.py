"""The lines at which a loop changes its gradients in place, or clips them."""

import bisect
from functools import partial
from typing import Any

from torch import Tensor

from ..model.parameters import Parameter
from ..model.tensors import byte_range
from .lines import user_line
from .operators import Observer

_OPERATORS = (
    *(f"{name}_.Tensor" for name in ("mul", "div", "add", "sub")),
    *(f"_foreach_{name}_.{other}" for name in ("mul", "div") for other in ("Tensor", "Scalar")),
    *("_foreach_add_.List", "_foreach_zero_", "zero_", "copy_", "clamp_", "nan_to_num_", "masked_fill_.Scalar"),
)


class Changes:
    def __init__(self, parameters: list[Parameter]) -> None:
        self._parameters = parameters
        self._keys: dict[tuple[str, str], dict[str, None]] = {}  # by operator and line
        self._held: list[tuple[int, int, str]] | None = None  # where each gradient begins and ends in memory

    def observers(self) -> dict[str, Observer]:
        """For the time between two passes, in which the gradients stay where they are."""
        self._held = None
        return {name: partial(self._change, name.partition(".")[0]) for name in _OPERATORS}

    def add_clip(self) -> None:
        self._keys.setdefault(("clip", user_line()), {})

    def header(self) -> list[dict[str, Any]]:
        return [{"op": op, "at": at, "keys": list(keys)} for (op, at), keys in self._keys.items() if at]

    def _change(self, operator: str, arguments: dict[str, Any]) -> None:
        if self._held is None:
            spans = ((byte_range(p.raw_gradient()), f"grad/{p.name}") for p in self._parameters)
            self._held = sorted((span.start, span.stop, key) for span, key in spans if span)
        targets, keys = arguments["self"], []
        for span in filter(None, map(byte_range, [targets] if isinstance(targets, Tensor) else targets)):
            first, end = (bisect.bisect(self._held, (address,)) for address in (span.start, span.stop))
            keys += [key for _, stop, key in self._held[max(first - 1, 0) : end] if stop > span.start]
        if keys:
            self._keys.setdefault((operator, user_line()), {}).update(dict.fromkeys(keys))
