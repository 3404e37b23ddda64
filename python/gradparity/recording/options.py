"""The settings of a recording."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..capture.patterns import Patterns
from ..model.parameters import Placement
from ..model.reshaping import Reshaping

_ALL, _NONE = Patterns("include", "*"), Patterns("exclude", ())
_REVEALS = {
    "clipped": "grad",
    "updated_buffer": "buffer",
    "input_grad": "activation_grad",
    "local_grad": "activation_grad",
    "routing": "input",
}


@dataclass(frozen=True)
class Options:
    activations: Patterns
    include: Patterns = _ALL
    exclude: Patterns = _NONE
    precision: Mapping[str, Any] = field(default_factory=dict)
    data_reduction: str | None = None
    row_dim: int = 0
    placement: Placement | None = None
    sketch: bool = False
    most_activation_bytes: float = math.inf  # in a step; past that, activations are sketched in any case
    balance: bool = True
    finds_loss: bool = False  # the loop logs none, so it is what the backward passes start from
    # A reference is given this run's random numbers, routing and BatchNorm statistics by pins, or this run is.
    is_pinned: bool = False
    entry: str = ""  # the module whose call is the forward pass
    pools_positions: bool = False  # of outputs, onto a few per sample, where a mask marks the padding
    always_pools: bool = False  # also where none does
    positions: str | None = None  # the order in which a context axis cuts them
    roles: Collection[str] = ()  # the axes whose roles were declared
    input_gradients: bool = True  # of the modules whose outputs are recorded
    follows_routing: bool = True  # the choices of experts
    reshaping: Reshaping = field(default_factory=Reshaping)
    keeps_all_state: bool = False  # also that of an optimizer whose ranks each have their own

    def wants(self, key: str) -> bool:
        kind, _, name = key.partition("/")
        if kind in _REVEALS and self.exclude.match(f"{_REVEALS[kind]}/{name}"):
            return False  # it would reveal what was to stay private
        return self.include.match(key) and not self.exclude.match(key)
