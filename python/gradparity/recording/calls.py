"""A forward pass, and how to record it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..routing.choices import Source
from .context import Cut


@dataclass
class Invocation:
    """A call of the model as the loop made it. A callback may put other arguments or another output in their place."""

    function: Callable[..., Any] | None  # that would make the call again, hooks included
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None


@dataclass(frozen=True)
class Call:
    """One forward pass of the model, or of one of its stages."""

    inputs: dict[str, Tensor]
    stage: int = 0
    number: int = 0  # among that stage's, in this step
    rows: int | None = None
    length: int | None = None  # of a row
    cut: Cut | None = None


@dataclass(frozen=True)
class Plan:
    """How to record a pass so that it can be compared with another run's."""

    inputs: dict[str, Tensor] | None = None  # in place of the call's
    spans: list[range] | None = None  # the positions of each row to compare, unless that is all of them
    numbers: Sequence[int] | None = None  # that the other run gave those positions, unless it counted them in order
    pools: bool = False  # outputs' positions, even if no input shows them
    sources: Sequence[Source] = ()  # whose routing to replay
