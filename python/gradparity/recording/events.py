"""What hooks and adapters report of a loop, and which of those calls belong to the step."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Concatenate, ParamSpec

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..capture.files import WHOLE_MODEL
from ..model.modules import Named, wrappers
from ..model.optimizers import unwrap_optimizers
from .calls import Invocation
from .input_gradients import InputGradHook
from .lifecycle import Phase
from .lines import user_line
from .operators import eager
from .rows import named_inputs, named_tensors
from .session import Session
from .step import EngineUpdate, Step

_P = ParamSpec("_P")


def _guarded(event: Callable[Concatenate["Events", _P], None]) -> Callable[Concatenate["Events", _P], None]:
    @functools.wraps(event)
    def call(events: "Events", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        events.report(event, events, *args, **kwargs)

    return call


class Events:
    """Calls nest, and only the outermost of each kind counts. No method raises an error of the recorder's own.

    What may fail in an adapter is passed as a function, or run through `report`, so that its failure ends the
    recording with an error and leaves the training alone.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._forwards = 0  # how deep inside the model's wrappers
        self._invocation = Invocation(None, (), {})  # the outermost of those
        self._backwards = 0  # reentrant checkpoints nest them
        self._clips = 0
        self._updates = 0  # an optimizer may step another, or its own base class
        self._closure_open = self._in_engine = self._in_scaler = False
        self._update_count = 0
        self._unrecorded = 0
        self._in_weights = False  # a backward pass for the weights alone, which repeats some of an earlier one
        self._entry = next(named.module for named in session.modules if named.name == session.options.entry)

    @property
    def modules(self) -> list[Named]:
        return self._session.modules

    @property
    def microbatch(self) -> int | None:
        return self._session.life.microbatch

    @property
    def is_in_model(self) -> bool:
        """Whether a forward pass of a recorded step is under way."""
        return self._forwards > 0 and self._session.step is not None

    def report(self, function: Callable[_P, None], /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        self._session.guarded(function)(*args, **kwargs)

    # The forward pass.

    @_guarded
    def begin_schedule(self) -> None:
        """A pipeline's stage is about to receive or send, which may come before its forward pass."""
        if self._is_training() and not self._forwards:
            self._session.ensure_step()
            if (step := self._session.step) and (not step.batch.forwards or step.batch.call.stage == 0):
                step.trace.is_open = False

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """The passes in this block are no part of the training."""
        self._unrecorded += 1
        try:
            yield
        finally:
            self._unrecorded -= 1

    def call_model(
        self,
        call: Callable[..., Any],
        again: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: Callable[[Invocation], dict[str, Any]] | None = None,
        part: torch.nn.Module | None = None,
    ) -> Any:
        """Makes a forward pass that no hook of the model would see, with `call`.

        `again` makes it as the loop did, through this very method. `inputs` gives the arguments that are its data, by
        name, where the model's own signature does not.
        """
        invocation = Invocation(again, args, kwargs)
        self.enter_model(invocation, part, inputs)
        output = None
        try:
            output = call(*invocation.args, **invocation.kwargs)
        finally:
            output = self.leave_model(output)
        return output

    @_guarded
    def enter_model(
        self,
        invocation: Invocation,
        part: torch.nn.Module | None = None,
        inputs: Callable[[Invocation], dict[str, Any]] | None = None,
    ) -> None:
        """`part` is the stage that was called, where the model has several."""
        if self._forwards:
            self._forwards += 1
        elif self._is_training():
            self._forwards, self._invocation = 1, invocation
            self._session.begin_forward()
            if step := self._session.step:
                self._session.tell(lambda each: each.before_model(invocation))
                part = self._entry if part is None else part
                inner = wrappers(part)[-1]
                entries = (named.module for named in self.modules if named.name == self._session.options.entry)
                if any(part in wrappers(entry)[1:] for entry in entries):
                    step.lines["bypass"] = user_line()
                arguments = ((), inputs(invocation)) if inputs else (invocation.args, invocation.kwargs)
                self._session.begin_call(part, named_inputs(inner, *arguments))
                step.precision.observe(self._session.options.entry, inner)

    def leave_model(self, output: Any) -> Any:
        """Returns the output that the loop is to get."""
        invocation = self._invocation if self._forwards == 1 else Invocation(None, (), {})
        invocation.output = output
        self._leave_model(output)
        output, invocation.output = invocation.output, None
        return output

    @_guarded
    def _leave_model(self, output: Any) -> None:
        if not self._forwards:
            return
        self._forwards -= 1
        if self._forwards or (step := self._session.step) is None:
            return
        if not step.is_staged and self._session.options.activations.match(WHOLE_MODEL):
            self._keep_model_output(step, output)
        self._session.end_call(step)
        number = step.batch.call.number
        for _, tensor in named_tensors("", output) if step.is_staged else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(eager(lambda _: self._resume(number)))
        self._session.tell(lambda each: each.after_model(self._invocation))

    def _keep_model_output(self, step: Step, output: Any) -> None:
        """Its first that is no scalar, as a loss that the model computes itself is."""
        tensor = next((each for _, each in named_tensors("", output) if each.ndim and each.requires_grad), None)
        if tensor is not None and (keep := step.batch.add_output(WHOLE_MODEL, tensor)):
            tensor.register_hook(eager(self._session.guarded(keep)))

    @_guarded
    def _resume(self, microbatch: int) -> None:
        if (step := self._session.step) and self._backwards and not self._in_weights:
            step.resume(microbatch)

    def per_rank(self, term: Callable[[list[int], int], Tensor]) -> Tensor | None:
        """In a reference, the mean of `term(rows, all rows)` over the rows of each of the run's passes; else None."""
        step = self._session.step
        return step.routers.per_pass(term) if step else None

    @_guarded
    def enter_module(self, name: str, module: torch.nn.Module) -> None:
        if not self._forwards and self._is_training():
            self._session.begin_forward()  # the loop calls `forward` itself, or the model's parts
        if self._session.step and (self._forwards or self._is_training()):
            self._session.step.precision.observe(name, module)
            self._session.step.entered.add(name)
            if module._parameters:
                self._session.step.routers.module = name

    @_guarded
    def module_output(
        self,
        name: str,
        output: Any,
        on_gradient: Callable[[Callable[[Tensor], None]], None],
        module: torch.nn.Module | None = None,
    ) -> None:
        """`on_gradient` is given the hook for the output's gradient, if that is wanted."""
        step = self._session.step
        if keep := step.batch.add_output(name, output, module) if step and self._forwards else None:
            on_gradient(self._session.guarded(lambda gradient: None if self._in_weights else keep(gradient)))

    @_guarded
    def module_input(self, name: str, input_hook: InputGradHook, output: Any, hold: Callable[[Any], None]) -> None:
        """Called as the module returns. `hold` is given the handles of the hooks."""
        step = self._session.step
        if keep := step.batch.add_input_gradient(name, input_hook.tensor) if step and self._forwards else None:
            on_term = self._session.guarded(lambda term: None if self._in_weights else keep(term))
            for handle in input_hook.listen((tensor for _, tensor in named_tensors("", output)), eager(on_term)):
                hold(handle)

    # The backward pass.

    @contextmanager
    def backward(self, root: Callable[[], float], tensor: Tensor | None = None) -> Iterator[None]:
        """`root` gives the number that is differentiated, or NaN, and `tensor` holds it."""
        outermost = not self._forwards and self._is_free()
        if outermost:
            self.report(self._session.begin_backward, root, tensor)
        # One that a model makes inside its forward pass adds to the gradients too.
        adds = self._is_free()
        if adds:
            self.report(self._session.watch_contributions)
        self._backwards += 1
        try:
            yield
        finally:
            self._backwards -= 1
            if adds and (step := self._session.step):
                step.contributions.unwatch()
            if outermost:
                self.report(self._session.end_backward)

    @contextmanager
    def weights_backward(self, microbatch: int | None) -> Iterator[None]:
        """The second half of a split backward pass, which adds up the weights' gradients by hand."""
        with self.backward(lambda: math.nan):
            if (step := self._session.step) and microbatch is not None:
                step.resume(microbatch, by_hand=True)
            self._in_weights = True
            try:
                yield
            finally:
                self._in_weights = False

    @_guarded
    def divided_afterwards(self, divisor: float) -> None:
        """A schedule divides the gradients by this, in place of the loss."""
        if step := self._session.step:
            step.late_divisor = divisor

    def reducing(self, units: list[Any]) -> AbstractContextManager[None]:
        """Collectives in this block carry copies of the gradients of the parameters that have these units."""
        step = self._session.step
        return step.trace.carrying(units) if step else nullcontext()

    @_guarded
    def ran_out_of_data(self) -> None:
        """This rank has left its loop, and will only stand in for its part of the others' collectives."""
        self._session.tell(lambda each: each.ran_out_of_data())

    # Clipping.

    def norm(self, call: Callable[[], Tensor]) -> Tensor:
        """`call` takes the norm of some gradients, and changes none."""
        if step := self._session.step:
            step.clips.by_hand.saw_norm = True
            step.changes.norm_line = step.changes.norm_line or user_line()
        with self._clipping():
            return call()

    def clip(self, tensors: list[Tensor], call: Callable[[], Tensor], max_norm: Any, norm_type: Any) -> Tensor:
        """`call` clips these parameters' gradients by their norm, and returns that."""
        step = None if self._clips or self._backwards else self._session.step
        if step:
            self.report(lambda: step.begin_clip(tensors, float(max_norm), float(norm_type)))
        with self._clipping():
            norm = call()
        if step:
            self.report(lambda: step.end_clip(tensors, float(max_norm), float(norm_type), norm))
        return norm

    @_guarded
    def before_value_clip(self, tensors: list[Tensor]) -> None:
        if step := self._session.step:
            step.before_value_clip(tensors)

    # Loss scaling.

    @_guarded
    def loss_scaled(self, scale: Callable[[], float]) -> None:
        self._session.ensure_step(forward_has_run=True)
        if step := self._session.step:
            step.loss_scale, step.has_scaler = scale(), True

    @_guarded
    def unscaled(self, optimizer: Optimizer) -> None:
        if step := self._session.step:
            step.unscaled(optimizer)

    @contextmanager
    def may_skip(self, optimizer: Any, skipped: Callable[[], bool]) -> Iterator[None]:
        """The block steps the optimizer unless it finds an overflow. `skipped` tells afterwards."""
        before, step = self._update_count, self._session.step
        if step:
            step.in_scaler = True
        self._in_scaler = True
        try:
            yield
        finally:
            self._in_scaler = False
        if step:
            step.in_scaler = False
        if self._in_engine:
            return
        # A fused optimizer is called all the same.
        self._note_skip(optimizer, skipped, was_called=self._update_count != before)
        self._tell_callbacks()

    # The update.

    @contextmanager
    def engine_update(self, outcome: Callable[[], EngineUpdate]) -> Iterator[None]:
        """The block unscales and clips the gradients, steps optimizers of its own, and shares the new weights."""
        if self._updates:
            yield
            return
        self._updates, self._in_engine = 1, True
        self.report(self._session.before_engine_update)
        try:
            yield
        finally:
            self._updates, self._in_engine = 0, False
        self.report(self._session.after_engine_update, outcome)
        self._tell_callbacks()

    def begin_update(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Callable[[], Any] | None:
        """Returns the closure to call in place of the given one, if that has to be watched."""
        if self._updates:
            if self._in_engine and self._updates == 1:
                self.report(self._session.before_inner_update, optimizer)
            self._updates += 1
            return None
        if self._backwards or not self._session.follows(optimizer):
            return None
        self._updates = 1
        self._update_count += 1
        if closure is None:
            self.report(self._session.before_update, optimizer)
            return None

        def first_closure() -> Any:
            """The gradients come into being inside the step. Those of the first call are the step's."""
            loss = closure()
            if self._closure_open:
                self._closure_open = False
                self.report(self._session.before_update, optimizer)
            return loss

        self._closure_open = True
        return first_closure

    def end_update(self) -> None:
        if self._updates:
            self._updates -= 1
            if not self._updates:
                self.report(self._session.after_update)
                self._tell_callbacks()

    @_guarded
    def _tell_callbacks(self) -> None:
        """Once it is known whether a loss scaler skipped the update."""
        if self._session.step and not self._in_scaler:
            self._session.tell(lambda each: each.after_update())

    @_guarded
    def _note_skip(self, optimizer: Any, skipped: Callable[[], bool], was_called: bool) -> None:
        for inner in filter(self._session.follows, unwrap_optimizers(optimizer)) if skipped() else ():
            if not was_called:
                self._session.before_update(inner)
                self._session.after_update()
            if step := self._session.step:
                step.skipped = True

    @contextmanager
    def _clipping(self) -> Iterator[None]:
        outermost = not self._clips and not self._backwards
        if outermost:
            self.report(self._session.enter, Phase.CLIP)
        self._clips += 1
        try:
            yield
        finally:
            self._clips -= 1
            if outermost:
                self.report(self._session.end_clip)

    def _is_free(self) -> bool:
        """False in a checkpoint's second forward pass, and in a line search."""
        busy = self._backwards or self._clips or self._unrecorded
        return not busy and (not self._updates or self._closure_open)

    def _is_training(self) -> bool:
        return torch.is_grad_enabled() and self._is_free()
