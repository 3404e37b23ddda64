"""The settings of a recording."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..capture.patterns import Patterns
from ..model.parameters import Placement


@dataclass(frozen=True)
class Options:
    include: Patterns
    exclude: Patterns
    activations: Patterns
    placement: Placement | None
    precision: Mapping[str, Any]
    data_reduction: str | None
    row_dim: int

    def wants(self, key: str) -> bool:
        return self.include.match(key) and not self.exclude.match(key)
