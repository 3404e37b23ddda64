"""What a recording tells whoever started it."""

from typing import Any

from torch.optim import Optimizer

from .calls import Call, Plan
from .step import Step


class RecorderCallbacks:
    """This one, for a loop that calls `record` itself, does nothing. An exception in any method ends the recording."""

    def begin_step(self, index: int) -> None:
        """Of any step, recorded or not, before its weights are read."""

    def step_opened(self, step: Step) -> None:
        """Of a recorded step, as are the rest."""

    def begin_forward(self, call: Call) -> Plan:
        return Plan()

    def end_forward(self, step: Step) -> None:
        pass

    def begin_backward(self) -> None:
        pass

    def before_update(self, optimizer: Optimizer) -> None:
        pass

    def after_update(self) -> None:
        """An optimizer has stepped, or its step was skipped. This may end the recording."""

    def end_step(self, step: Step) -> dict[str, Any]:
        """Returns further fields of the step's header."""
        return {}

    def failed(self, error: Exception) -> None:
        pass

    def stopped(self) -> None:
        """The recording is over, and its hooks are gone."""
