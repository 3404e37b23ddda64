"""What a recording tells the launcher, which chooses its steps and feeds a reference."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer


class Guide:
    """This one, for a loop that calls `record` itself, does nothing. An exception in any method ends the recording."""

    def begin_step(self, index: int) -> None:
        """Of any step, recorded or not, before its weights are read."""

    def begin_forward(self, inputs: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[range] | None]:
        """The inputs to record, and for each row the positions to compare, unless that is all of them."""
        return inputs, None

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
