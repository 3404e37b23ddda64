"""What a recording tells whoever started it."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .calls import Call, Invocation, Plan
from .step import Step


class RecorderCallbacks:
    """A session tells each of its callbacks in turn. An exception in any method ends the recording."""

    def begin_step(self) -> None:
        """Of any step, recorded or not, before its weights are read."""

    def before_model(self, invocation: Invocation) -> None:
        """Of a recorded step, as are the rest. Nothing of the call has been recorded yet."""

    def begin_forward(self, call: Call, plan: Plan) -> Plan:
        """`plan` is that of the callbacks before this one."""
        return plan

    def end_forward(self, step: Step) -> None:
        pass

    def after_model(self, invocation: Invocation) -> None:
        """Its output has been recorded."""

    def begin_backward(self, root: Tensor | None) -> None:
        """`root` is None unless one number is differentiated."""

    def end_backward(self) -> None:
        pass

    def before_update(self, optimizer: Optimizer) -> None:
        pass

    def at_update(self, optimizer: Optimizer) -> None:
        """The gradients that the optimizer gets have been recorded."""

    def after_update(self) -> None:
        """An optimizer has stepped, or its step was skipped. This may end the recording."""

    def end_step(self, step: Step) -> dict[str, Any]:
        """Returns further fields of the step's header."""
        return {}

    def ran_out_of_data(self) -> None:
        """Of any step. This rank takes no further one, though others may."""

    def failed(self, error: Exception) -> None:
        pass

    def stopped(self) -> None:
        """The recording is over, and its hooks are gone."""
