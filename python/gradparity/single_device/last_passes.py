"""Measures a baseline's noise: its last microbatch is computed three more times, once the recording is over."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..model.modules import has_compiled_code
from ..pins.microbatches import are_same, checksum_of
from ..pins.pin import Pin, PinnedRun
from ..recording.calls import Invocation
from ..recording.contributions import Contributions
from ..recording.step import Step
from .noise import Noise, disturbed
from .own_microbatch import OwnMicrobatch
from .repeater import Buckets, another_pass


class LastPasses(Pin):
    """The job is stopped afterwards, so it does not matter what they add to its gradients."""

    def __init__(self, run: PinnedRun) -> None:
        super().__init__(run)
        self._open: OwnMicrobatch | None = None
        self._last: OwnMicrobatch | None = None
        self._step: Step | None = None

    def before_model(self, invocation: Invocation) -> None:
        if (step := self.run.session.step) and not step.is_staged:
            self._step, self._last = step, None
            self._open = self._open or OwnMicrobatch(None, step.parameters[0].tensor.device, same_shapes=False)
            self._open.before_model(invocation)

    def after_model(self, invocation: Invocation) -> None:
        if self._open:
            self._open.after_model(invocation)

    def begin_backward(self, root: Tensor | None) -> None:
        own, self._open = self._open, None
        if own:
            own.end_loss()
        if own and root is not None:
            own.tape.end(root)
            self._last = own

    def measure(self) -> dict[str, Any]:
        """Fields for the header. All ranks call it together, since the passes have the job's collectives."""
        step, own = self._step, self._last
        if step is None or own is None or has_compiled_code(step.modules) or step.routers.choices:
            return {}
        first, second = (_gradients_of(step, own) for _ in range(2))
        with disturbed(step.modules, wide=True):
            noise = Noise()
            noise.add(first, _gradients_of(step, own))
        return {"repeat_noise": noise.header(), "repeats": are_same(checksum_of(first), checksum_of(second))}


def _gradients_of(step: Step, own: OwnMicrobatch) -> Buckets:
    contributions = Contributions(step.file, step.mesh, False, step.options.reshaping)
    with another_pass(step), torch.enable_grad(), ExitStack() as stack:
        backward = own.repeat(1, torch.autograd.backward)
        contributions.watch(step.parameters, 0, 1, lambda hook: hook)
        stack.callback(contributions.unwatch)
        backward()
    return contributions.latest
