"""What a recording tells the launcher, which chooses its steps and feeds a reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..routing.choices import Source
from .context import Cut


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
    folds: bool = False  # outputs' positions, even if no input shows them
    sources: Sequence[Source] = ()  # whose routing to replay


class Guide:
    """This one, for a loop that calls `record` itself, does nothing. An exception in any method ends the recording."""

    def begin_step(self, index: int) -> None:
        """Of any step, recorded or not, before its weights are read."""

    def begin_forward(self, call: Call) -> Plan:
        return Plan()

    def end_forward(self) -> None:
        """Of a recorded step, as are the rest."""

    def begin_backward(self) -> None:
        pass

    def before_update(self, optimizer: Optimizer) -> None:
        pass

    def after_update(self) -> None:
        """An optimizer has stepped, or its step was skipped. This may end the recording."""

    def header(self) -> dict[str, Any]:
        """Further fields of the step's header."""
        return {}

    def failed(self, error: Exception) -> None:
        pass
