"""Follows the loop from step to step, and keeps the recorder's own failures away from it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import methodcaller
from typing import Any, ParamSpec

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..capture.files import file_name
from ..capture.writer import amend_header
from ..errors import GradparityError, InputError, RecordingError, brief, say
from ..model.mesh import Mesh, MeshSource
from ..model.modules import Named
from ..model.parameters import Parameter
from ..model.sharded import ShardedModel
from ..model.stages import stage_of
from ..model.tensors import byte_range
from ..registry import active
from .callbacks import RecorderCallbacks
from .calls import Plan
from .context import cuts_rows, find_context_axes
from .cuda_graphs import refuse_cuda_graph
from .destination import Destination
from .handles import Handles
from .header import header_of
from .idle_copies import leave_out_idle_copies
from .lifecycle import LifeCycle, Phase
from .messages import announcement, expected_bytes, gaps
from .operators import Intercept, Observer, Watch, together
from .optimizer_steps import OptimizerSteps
from .options import Options
from .sharing_optimizers import allow_for_sharing
from .step import EngineUpdate, Step
from .stopwatch import Stopwatch
from .trace import EarlyCalls

_P = ParamSpec("_P")


class Session:
    """Moves the life cycle on with each event of the loop, and records the steps that were asked for."""

    def __init__(
        self,
        destination: Destination,
        model: ShardedModel,
        optimizers: list[Optimizer],
        steps: range,
        options: Options,
        callbacks: Sequence[RecorderCallbacks] = (),
        first_step: int = 0,
    ) -> None:
        """`first_step` is the number of the step with which the loop begins."""
        self.destination, self._model, self.optimizers = destination, model, optimizers
        self._steps, self.options, self._callbacks = steps, options, callbacks
        self.step: Step | None = None  # None between the steps that are recorded
        self._stopped: Step | None = None  # the step in which the recording failed
        self.written: list[int] = []
        self.failure: Exception | None = None
        self._remove_hooks: Callable[[], None] = lambda: None
        self.life = LifeCycle(first_step)
        self._logged_early: set[str] = set()  # the names that the open step was given before its update
        self.optimizer_steps = OptimizerSteps(optimizers)
        self._watches: dict[str, Watch | Intercept | Handles] = {}
        self._early = EarlyCalls()
        self.clock = Stopwatch()  # of the recorder's own work

    @property
    def modules(self) -> list[Named]:
        return self._model.modules

    @property
    def parameters(self) -> list[Parameter]:
        return self._model.parameters

    @property
    def mesh(self) -> Mesh:
        return self._model.mesh

    @property
    def is_over(self) -> bool:
        return self.life.phase is Phase.OVER

    @property
    def is_updated(self) -> bool:
        """Whether a step that is being recorded has had its update."""
        return self.step is not None and self.life.updated

    def tell(self, event: Callable[[RecorderCallbacks], None]) -> None:
        for callbacks in self._callbacks:
            event(callbacks)

    def start(self, remove_hooks: Callable[[], None]) -> None:
        joins_late = any(adapter.joins_late(self.modules) for adapter in active(MeshSource))
        self.destination.claim(self.mesh, None if joins_late else self._announcement)
        self._watch_early()
        self._remove_hooks = remove_hooks

    def end_with(self, index: int) -> None:
        """Makes that step the last."""
        self._steps = range(self._steps.start, index + 1)

    @contextmanager
    def gradients_unwatched(self) -> Iterator[None]:
        """For work of the callbacks' own, which is neither a clip nor a change by the loop."""
        self._unwatch("aten")
        try:
            yield
        finally:
            self._watch_gradients()

    def drop_step(self) -> None:
        """Nothing is kept of the step under way, and those that follow it keep their numbers."""
        for namespace in list(self._watches):
            self._unwatch(namespace)
        if self.step:
            self.step.contributions.unwatch()
            self.step.file.discard()
        self.step = None

    def start_with(self, index: int) -> None:
        """Moves the steps that are still to be recorded, so that they begin there."""
        self._steps = range(index, index + len(self._steps))
        self._watch_early()

    def _announcement(self) -> str:
        size = expected_bytes(self.modules, self.parameters, self.optimizers, self._steps, self.options)
        return announcement(self.destination.folder, self._steps, self.mesh, size, self.options)

    def guarded(self, function: Callable[_P, None]) -> Callable[_P, None]:
        """An error in `function` ends the recording, not the step: the other ranks would wait for this one."""

        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> None:
            if self.is_over:
                return
            try:
                with self.clock:
                    function(*args, **kwargs)
            except Exception as error:
                self.failure = error
                why = error if isinstance(error, GradparityError) else brief(error)
                say(f"rank {self.mesh.rank} stops recording: {why}")
                self._stop()
                self.tell(methodcaller("failed", error))

        return call

    # The loop's events.

    def ensure_step(self, forward_has_run: bool = False) -> None:
        """Opens the next step, unless one is under way."""
        refuse_cuda_graph()
        if self.life.is_open and not self.life.updated:
            return
        self._close(None)
        self.life.move(Phase.CLOSED)
        self.life.move(Phase.FORWARD)
        self.optimizer_steps, self._logged_early = OptimizerSteps(self.optimizers), set()
        early, self._early = self._early, EarlyCalls()
        if self.life.index >= self._steps.stop:
            self._stop()
        elif self.life.index not in self._steps:
            self.tell(lambda each: each.begin_step())
        else:
            self._model.discover()
            if not self.written:
                self.destination.claim(self.mesh, self._announcement)
            self.tell(lambda each: each.begin_step())
            path = self.destination.folder / file_name(self.life.index, self.mesh.rank)
            self.step = Step(path, self.life, self.modules, self.parameters, self.mesh, self.options)
            self.step.begin(forward_has_run)
            if self.mesh.world_size > 1:
                self.step.trace.adopt(early)
                self._watch("c10d", self.step.trace.observers())
                self._watches["handles"] = self.step.handles
                self.step.handles.watch()
            if self.options.follows_routing:
                self._watches["aten:topk"] = Intercept(["topk"], self._top_k)
            if self.step.found_loss:
                self._watch("aten:loss", self.step.found_loss.observers())

    def prepare_for_log(self, names: set[str]) -> None:
        """A name that this loop logs before its update, and now logs again after it, begins the next step."""
        saw_forward = self.step is None or self.step.batch.forwards > 0
        early = self._logged_early - {"loss", "grad_norm", "max_norm"} if saw_forward else self._logged_early
        if not self.life.is_open or (self.life.updated and names <= early):
            self.ensure_step(forward_has_run="loss" in names)
        if not self.life.updated:
            self._logged_early |= names

    def is_complete(self) -> bool:
        return self.is_over or (self.life.updated and self.life.index == self._steps[-1])

    def begin_forward(self) -> None:
        self.ensure_step()
        self.enter(Phase.FORWARD)

    def begin_call(self, part: nn.Module, inputs: dict[str, Tensor]) -> None:
        """Of the model or one of its stages, in a step that is being recorded."""
        if self.step is None:
            return
        if self._model.roles is None:
            shown = find_context_axes(inputs, self.mesh, self.destination.run)
            self._model.roles = {name: "context" for name in shown if name not in self.options.roles}
            self.mesh.recast(self._model.roles)
        call = self.step.batch.call_of(inputs, stage_of(part, self._model.root, self.mesh))
        self.step.begin_forward(
            call, functools.reduce(lambda plan, each: each.begin_forward(call, plan), self._callbacks, Plan())
        )

    def end_call(self, step: Step) -> None:
        if self._model.cuts_rows is None:
            self._model.cuts_rows = cuts_rows(step.batch.call.inputs, step.trace.calls, self.mesh, self.destination.run)
        step.batch.has_part_of_the_rows = self._model.cuts_rows
        step.end_forward()
        self.tell(lambda each: each.end_forward(step))

    def begin_backward(self, root: Callable[[], float], tensor: Tensor | None = None) -> None:
        self.ensure_step(forward_has_run=True)
        self.enter(Phase.BACKWARD)
        if self.step:
            self.step.begin_backward(root(), tensor)
            self.tell(lambda each: each.begin_backward(tensor))

    def end_backward(self) -> None:
        if self.step:
            self.step.end_backward()
            self.tell(lambda each: each.end_backward())
        self.enter(Phase.SYNC)

    def watch_contributions(self) -> None:
        if self.step:
            self.step.watch_contributions(self.guarded, len(self.optimizers) > 1)

    def end_clip(self) -> None:
        if self.life.is_open:
            self.life.end_clip()
            self._watch_gradients()

    def follows(self, optimizer: Optimizer) -> bool:
        return self.optimizer_steps.follows(optimizer, self.parameters)

    def before_update(self, optimizer: Optimizer) -> None:
        if self.optimizer_steps.has_stepped(optimizer) or not self.life.is_open:
            self.ensure_step(forward_has_run=True)
        self.enter(Phase.UPDATE)
        self.optimizer_steps.stepped.append(optimizer)
        if self.step:
            waiting = self.optimizer_steps.waiting(self.parameters)
            self._begin_update(self.step, optimizer, functools.partial(self.step.before_update, later=waiting))

    def before_engine_update(self) -> None:
        self.ensure_step(forward_has_run=True)
        self.enter(Phase.UPDATE)
        self.optimizer_steps.stepped += self.optimizers
        if self.step:
            self.step.take_gradients()

    def before_inner_update(self, optimizer: Optimizer) -> None:
        if self.step:
            self._begin_update(self.step, optimizer, self.step.before_inner_update)

    def _begin_update(self, step: Step, optimizer: Optimizer, take_gradients: Callable[[Optimizer], None]) -> None:
        self.tell(lambda each: each.before_update(optimizer))
        step.take_state(optimizer)
        take_gradients(optimizer)
        self.tell(lambda each: each.at_update(optimizer))

    def after_engine_update(self, outcome: Callable[[], EngineUpdate]) -> None:
        if self.step:
            self.step.end_engine_update(outcome())
        self.after_update()

    def after_update(self) -> None:
        if self.step:
            allow_for_sharing(self.step)
        self.enter(Phase.UPDATED)
        if self.optimizer_steps.all_stepped:
            self._unwatch("c10d")
            self._watch_early()

    def finish(self, error: BaseException | None) -> None:
        """Publishes the open step. Raises what went wrong with the recording, unless the loop has its own error."""
        try:
            self.guarded(self._close_last)(error)
        finally:
            self._stop()
            self.release()
        if error is not None:
            return
        if self.failure is not None:
            kind = InputError if isinstance(self.failure, InputError) else RecordingError
            kept = f"; the files of steps {self.written} are whole" if self.written else ""
            raise kind(
                f"the capture in {self.destination.folder} is incomplete: {self.failure}{kept}"
            ) from self.failure
        if not self.written:
            raise RecordingError(
                f"nothing was recorded in {self.destination.folder}: the loop ended before the backward pass of step "
                f"{self._steps.start}; run the training loop inside the `with` block"
            )
        if (taken := self.written[-1] + 1 - self._steps.start) < len(self._steps):
            self.destination.tell(self.mesh, [f"the loop ended after {taken} of {len(self._steps)} steps"])

    def _top_k(self, _: str, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values, indices = run()
        scores, dim = args[0], args[2] if len(args) > 2 else kwargs.get("dim", -1)

        def pin() -> None:
            taken = self.step.routers.choose(scores, dim, indices) if self.step else None
            if taken is not None:
                values.copy_(scores.gather(dim, indices.copy_(taken)))

        if (args[3] if len(args) > 3 else kwargs.get("largest", True)) and byte_range(scores):
            self.guarded(pin)()
        return values, indices

    def _watch_early(self) -> None:
        if self.life.index + 1 in self._steps and dist.is_available():
            self._watch("c10d", self._early.observers())

    def enter(self, phase: Phase) -> None:
        """Events before the first step and after the last belong to none."""
        refuse_cuda_graph()
        if self.life.is_open:
            self.life.move(phase)
            self._watch_gradients()

    def _watch_gradients(self) -> None:
        """A hand-written clip is looked for in SYNC alone, since watching operators slows them down."""
        if self.step and self.life.phase is Phase.SYNC:
            if "aten" not in self._watches:
                changes = self.step.changes.observers()
                uses = dict.fromkeys(changes, self.step.handles.observe)
                self._watch("aten", together(changes, self.step.clips.by_hand.observers(), uses))
        elif self.step and self.life.phase is Phase.UPDATED:
            self._watch("aten", self.step.changes.observers(not self.optimizer_steps.all_stepped, of_weights=True))
        else:
            self._unwatch("aten")

    def _close_last(self, error: BaseException | None) -> None:
        """A loop that ended well before its last step says so, or its capture would look like a killed job's."""
        well, last, published = _ends_well(error), self._steps[-1], len(self.written)
        self._close(error, ended_early=well and self.life.index < last)
        if well and 0 < published == len(self.written):
            # A further forward pass had the previous step published, and came to nothing.
            amend_header(
                self.destination.folder / file_name(self.written[-1], self.mesh.rank),
                self.destination.run,
                {"ended_early": True},
            )

    def _close(self, error: BaseException | None, ended_early: bool = False) -> None:
        step = self.step
        for namespace in list(self._watches):
            self._unwatch(namespace)
        if step is None:
            return
        whole = self.life.updated and self.optimizer_steps.all_stepped
        aborted = None if whole or _ends_well(error) else brief(error)
        if aborted is None and not (self.life.differentiated or self.life.updated):
            step.file.discard()
            self.step = None
            return
        if self.life.updated:
            step.leave_for_later(self.optimizer_steps.waiting(self.parameters))
        if aborted is None:
            step.take_gradients()
        header: dict[str, Any] = {"step": self.life.index, "rank": self.mesh.rank, "world_size": self.mesh.world_size}
        header |= {"mesh": self.mesh.header(), "run": self.destination.run, "last_step": self._steps[-1]}
        header |= {"ended_early": True} if ended_early else {}
        self.tell(lambda each: header.update(each.end_step(step)))
        step.take_rest(updated=self.life.updated and aborted is None, aborted=aborted)
        if self.options.is_pinned and self.life.updated and aborted is None:
            leave_out_idle_copies(step)
        header = self.options.reshaping.header(header | header_of(step, aborted))
        step.file.publish(header, with_contributions=self.options.balance)
        self.step = None
        if not self.written and aborted is None:
            self.destination.tell(self.mesh, gaps(step, self.options))
        self.written.append(self.life.index)

    def _watch(self, namespace: str, observers: dict[str, Observer]) -> None:
        if namespace not in self._watches:
            guarded = {name: self.guarded(observer) for name, observer in observers.items()}
            self._watches[namespace] = Watch(namespace.partition(":")[0], guarded, in_this_thread=namespace == "aten")

    def _unwatch(self, namespace: str) -> None:
        if namespace in self._watches:
            self._watches.pop(namespace).close()

    def _stop(self) -> None:
        self.life.move(Phase.OVER)
        step, self.step = self.step, None
        try:
            if step is not None:
                step.file.discard()
                self._stopped = step
        finally:
            if self.failure is None:
                self.release()

    def release(self) -> None:
        """Takes every hook away. After a failure this waits, as an optimizer may be going through its hooks."""
        for namespace in list(self._watches):
            self._unwatch(namespace)
        if self._stopped is not None:
            self._stopped.contributions.unwatch()
        self._remove_hooks()
        self.tell(lambda each: each.stopped())


def _ends_well(error: BaseException | None) -> bool:
    """Leaving a loop early through a generator or sys.exit(0) is no failure."""
    return error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
