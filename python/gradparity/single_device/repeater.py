"""Makes a pass once more, so that it leaves no trace in the step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ..pins.batches import RestoreBatches
from ..pins.generators import Generators
from ..recording.contributions import Contributions
from ..recording.events import Events
from ..recording.replay_support import ReplaySupport
from ..recording.step import Step
from ..registry import active
from .buffers import SharedBuffers

Buckets = dict[str, Tensor]  # of each parameter's gradient
Repeat = Callable[[], Callable[[], None]]  # makes the forward passes, and returns what makes the backward pass


class Repeater:
    def __init__(self, batches: RestoreBatches, events: Events, backward: Callable[..., None]) -> None:
        """`backward` is autograd's, as the recording watches it."""
        self._batches, self._events, self.backward = batches, events, backward

    @contextmanager
    def unseen(self, step: Step) -> Iterator[None]:
        buffers, generators = SharedBuffers(step.modules), Generators.take()
        self._batches.is_repeating, calls = True, len(step.trace.calls)
        try:
            with self._events.unrecorded(), self._batches.run.session.gradients_unwatched():
                yield
        finally:
            self._batches.is_repeating = False
            del step.trace.calls[calls:]
            buffers.undo()
            generators.restore()

    def gradients_of(self, step: Step, repeat: Repeat) -> Buckets | None:
        """None where a kernel adds a weight's gradient to a buffer by itself, and would add this pass's too."""
        if any(getattr(parameter.tensor, "grad_added_to_main_grad", False) for parameter in step.parameters):
            return None
        contributions = Contributions(step.file, step.mesh, False, step.options.reshaping)
        with self.unseen(step), another_pass(step) as stack:
            backward = repeat()
            leaves = {id(leaf): leaf for p in step.parameters if (leaf := p.leaf()) is not None and leaf.requires_grad}
            for leaf in leaves.values():
                stack.callback(leaf.register_hook(_nothing).remove)
                if leaf.grad is not None and leaf.ndim > 1:  # which a kernel may take, and add this pass's to
                    stack.callback(setattr, leaf, "grad", leaf.grad)
                    leaf.grad = None
            contributions.watch(step.parameters, 0, 1, lambda hook: hook)
            stack.callback(contributions.unwatch)
            backward()
        return contributions.latest


def another_pass(step: Step) -> ExitStack:
    stack = ExitStack()
    for adapter in active(ReplaySupport):
        stack.enter_context(adapter.another_pass(step.modules))
    return stack


def _nothing(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
