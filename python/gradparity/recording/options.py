"""The settings of a recording."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..capture.patterns import Patterns
from ..model.parameters import Placement
from ..routing.choices import Source

_REVEALS = {
    "clipped": "grad",
    "updated_buffer": "buffer",
    "input_grad": "activation_grad",
    "local_grad": "activation_grad",
    "routing": "input",
}


@dataclass(frozen=True)
class Options:
    include: Patterns
    exclude: Patterns
    activations: Patterns
    placement: Placement | None
    precision: Mapping[str, Any]
    data_reduction: str | None
    row_dim: int
    sketch: bool = False
    balance: bool = True
    # For the launcher.
    launched: bool = False  # nothing is logged, and what depends on the layout by right is provided for
    entry: str = ""  # the module whose call is the forward pass
    always_folds: bool = False  # outputs' positions, also where no mask marks the padding
    positions: str | None = None  # the order in which a context axis cuts them
    roles: Collection[str] = ()  # the axes whose roles were declared
    input_gradients: bool = True  # of the modules whose outputs are recorded

    def wants(self, key: str) -> bool:
        kind, _, name = key.partition("/")
        if kind in _REVEALS and self.exclude.match(f"{_REVEALS[kind]}/{name}"):
            return False  # it would reveal what was to stay private
        return self.include.match(key) and not self.exclude.match(key)


@dataclass(frozen=True)
class Replayed:
    """What makes a recording that of one step of a replay, whose folder is claimed already."""

    run: str
    step: int
    last_step: int
    inputs: Mapping[str, Tensor]  # as captured, before any cast
    copied: list[str]  # the kinds of key that come from the candidate
    warnings: list[str]
    sources: Sequence[Source] = ()  # whose routing to replay
