"""Follows the loop from step to step, and keeps the recorder's own failures away from it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..adapters.interface import EngineUpdate
from ..adapters.registry import active
from ..capture.files import claim_folder, file_name, new_run_id
from ..capture.writer import amend_header
from ..errors import InputError, RecordingError, brief, say
from ..model.mesh import Mesh
from ..model.modules import walk
from ..model.parameters import Parameter, are_hidden, find_parameters
from ..model.stages import stage_of
from ..model.tensors import byte_range
from .context import find_context_axes
from .guide import Guide, Plan
from .ledger import EarlyCalls
from .lifecycle import LifeCycle, Phase
from .messages import announcement, expected_bytes, gaps
from .operators import Intercept, Observer, Watch, together
from .options import Options, Replayed
from .step import Step
from .turns import Turns

_P = ParamSpec("_P")


class Session:
    """Moves the life cycle on with each event of the loop, and records the steps that were asked for."""

    def __init__(
        self,
        folder: Path,
        model: nn.Module,
        optimizers: list[Optimizer],
        steps: range,
        options: Options,
        find_mesh: Callable[[list[Any], list[Any]], Mesh],
    ) -> None:
        self.folder, self.optimizers, self.options, self._steps = folder, optimizers, options, steps
        self._model, self._find_mesh = model, find_mesh
        self._replayed: Replayed | None = None
        self.step: Step | None = None  # None between the steps that are recorded
        self._stopped: Step | None = None  # the step in which the recording failed
        self.written: list[int] = []
        self.failure: Exception | None = None
        self.on_done: Callable[[], None] = lambda: None
        self._life = LifeCycle()
        self._logged_early: set[str] = set()  # the names that the open step was given before its update
        self.turns = Turns(optimizers)
        self._watches: dict[str, Watch | Intercept] = {}
        self._early = EarlyCalls()
        self._roles: dict[str, str] | None = None  # that the first forward pass showed
        self._run = ""
        self._overwrite, self._claimed_for = False, 0  # ranks
        self.guide = Guide()
        self.modules = walk(model)
        self.parameters: list[Parameter] = []
        self._discover()

    @property
    def is_over(self) -> bool:
        return self._life.phase is Phase.OVER

    @property
    def is_updated(self) -> bool:
        """Whether a step that is being recorded has had its update."""
        return self.step is not None and self._life.updated

    @property
    def run(self) -> str:
        return self._run

    @property
    def microbatch(self) -> int | None:
        return self._life.microbatch

    def start(self, overwrite: bool) -> None:
        self._overwrite = overwrite
        if self._replayed is None:
            self._claim(announce=not any(adapter.joins_late(self.modules) for adapter in active()))
            self._watch_early()

    def end_with(self, index: int) -> None:
        """Makes that step the last."""
        self._steps = range(self._steps.start, index + 1)

    def _claim(self, announce: bool) -> None:
        self._run = new_run_id(self.mesh.world_size)
        claim_folder(self.folder, self._run, self._overwrite)
        if announce:
            self._claimed_for = self.mesh.world_size
            size = expected_bytes(self.modules, self.parameters, self.optimizers, self._steps, self.options)
            self._say_once(announcement(self.folder, self._steps, self.mesh, size, self.options))

    def replay(self, replayed: Replayed) -> None:
        self._replayed, self._run = replayed, replayed.run
        self._life, self._steps = LifeCycle(replayed.step), range(replayed.step, replayed.step + 1)

    def guarded(self, function: Callable[_P, None]) -> Callable[_P, None]:
        """An error in `function` ends the recording, not the step: the other ranks would wait for this one."""

        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> None:
            if self.is_over:
                return
            try:
                function(*args, **kwargs)
            except Exception as error:
                self.failure = error
                say(f"rank {self.mesh.rank} stops recording: {error}")
                self._stop()
                self.guide.failed(error)

        return call

    # The loop's events.

    def ensure_step(self, forward_has_run: bool = False) -> None:
        """Opens the next step, unless one is under way."""
        if self._life.is_open and not self._life.updated:
            return
        self._close(None)
        self._life.move(Phase.CLOSED)
        self._life.move(Phase.FORWARD)
        self.turns, self._logged_early = Turns(self.optimizers), set()
        early, self._early = self._early, EarlyCalls()
        if self._life.index >= self._steps.stop:
            self._stop()
        elif self._life.index not in self._steps:
            self.guide.begin_step(self._life.index)
        else:
            self._discover()
            # A trainer may start its process group after the recording has begun.
            if self._replayed is None and not self.written and self._claimed_for != self.mesh.world_size:
                self._claim(announce=True)
            self.guide.begin_step(self._life.index)
            path = self.folder / file_name(self._life.index, self.mesh.rank)
            self.step = Step(path, self._life, self.modules, self.parameters, self.mesh, self.options)
            self.step.begin(forward_has_run)
            if self._replayed is not None:
                self.step.batch.fix_inputs(self._replayed.inputs)
                self.step.warnings += self._replayed.warnings
            if self.mesh.world_size > 1:
                self.step.ledger.adopt(early)
                self._watch("c10d", self.step.ledger.observers())
            self._watches["aten:topk"] = Intercept(["topk"], self._top_k)
            if self.step.found_loss:
                self._watch("aten:loss", self.step.found_loss.observers())

    def prepare_for_log(self, names: set[str]) -> None:
        """A name that this loop logs before its update, and now logs again after it, begins the next step."""
        saw_forward = self.step is None or self.step.batch.forwards > 0
        early = self._logged_early - {"loss", "grad_norm", "max_norm"} if saw_forward else self._logged_early
        if not self._life.is_open or (self._life.updated and names <= early):
            self.ensure_step(forward_has_run="loss" in names)
        if not self._life.updated:
            self._logged_early |= names

    def is_complete(self) -> bool:
        return self.is_over or (self._life.updated and self._life.index == self._steps[-1])

    def begin_forward(self) -> None:
        self.ensure_step()
        self._enter(Phase.FORWARD)

    def begin_call(self, part: nn.Module, inputs: dict[str, Tensor]) -> None:
        """Of the model or one of its stages, in a step that is being recorded."""
        if self.step is None:
            return
        if self._roles is None:
            shown = find_context_axes(inputs, self.mesh, self._run)
            self._roles = {name: "context" for name in shown if name not in self.options.roles}
            self.mesh.recast(self._roles)
        call = self.step.batch.call_of(inputs, stage_of(part, self._model, self.mesh))
        plan = self.guide.begin_forward(call)
        if self._replayed is not None and call.rows == len(self._replayed.sources):
            plan = Plan(sources=self._replayed.sources)
        self.step.begin_forward(call, plan)

    def begin_backward(self, root: Callable[[], float], tensor: Tensor | None = None) -> None:
        self.ensure_step(forward_has_run=True)
        self._enter(Phase.BACKWARD)
        if self.step:
            self.step.begin_backward(root(), tensor)
            self.guide.begin_backward()

    def watch_contributions(self) -> None:
        if self.step:
            self.step.watch_contributions(self.guarded, len(self.optimizers) > 1)

    def end_backward(self) -> None:
        self._enter(Phase.SYNC)

    def begin_clip(self) -> None:
        self._enter(Phase.CLIP)

    def end_clip(self) -> None:
        if self._life.is_open:
            self._life.end_clip()
            self._watch_gradients()

    def follows(self, optimizer: Optimizer) -> bool:
        return self.turns.follows(optimizer, self.parameters)

    def before_update(self, optimizer: Optimizer) -> None:
        if self.turns.has_stepped(optimizer) or not self._life.is_open:
            self.ensure_step(forward_has_run=True)
        self._enter(Phase.UPDATE)
        self.turns.stepped.append(optimizer)
        if self.step:
            self.guide.before_update(optimizer)
            self.step.take_state(optimizer)
            self.step.before_update(optimizer, self.turns.waiting(self.parameters))

    def before_engine_update(self) -> None:
        self.ensure_step(forward_has_run=True)
        self._enter(Phase.UPDATE)
        self.turns.stepped += self.optimizers
        if self.step:
            self.step.take_gradients()

    def before_inner_update(self, optimizer: Optimizer) -> None:
        if self.step:
            self.guide.before_update(optimizer)
            self.step.take_state(optimizer)
            self.step.before_inner_update(optimizer)

    def after_engine_update(self, outcome: Callable[[], EngineUpdate]) -> None:
        if self.step:
            self.step.end_engine_update(outcome())
        self.after_update()

    def after_update(self) -> None:
        self._enter(Phase.UPDATED)
        if self.turns.are_all_taken:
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
            raise kind(f"the capture in {self.folder} is incomplete: {self.failure}{kept}") from self.failure
        if not self.written:
            raise RecordingError(
                f"nothing was recorded in {self.folder}: the loop ended before the backward pass of step "
                f"{self._steps.start}; run the training loop inside the `with` block"
            )
        if len(self.written) < len(self._steps):
            self._say_once(f"the loop ended after {len(self.written)} of {len(self._steps)} steps")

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
        if self._life.index + 1 in self._steps and dist.is_available():
            self._watch("c10d", self._early.observers())

    def _enter(self, phase: Phase) -> None:
        """Events before the first step and after the last belong to none."""
        if self._life.is_open:
            self._life.move(phase)
            self._watch_gradients()

    def _watch_gradients(self) -> None:
        """A hand-written clip is looked for in SYNC alone, since watching operators slows them down."""
        if self.step and self._life.phase is Phase.SYNC:
            self._watch("aten", together(self.step.changes.observers(), self.step.clips.by_hand.observers()))
        elif self.step and self._life.phase is Phase.UPDATED and not self.turns.are_all_taken:
            self._watch("aten", self.step.changes.observers())
        else:
            self._unwatch("aten")

    def _discover(self) -> None:
        """Looks again before each step, since a trainer may shard the model after the recording has begun."""
        modules = walk(self._model)
        parameters = find_parameters(modules)
        if self.parameters and are_hidden(self.parameters, parameters):
            return
        self.modules, self.parameters = modules, parameters
        self.mesh = self._find_mesh(modules, [p.spec for p in parameters if p.spec is not None])
        self.mesh.recast(self._roles or {})
        for parameter in parameters:
            if nn.parameter.is_lazy(parameter.tensor):
                raise InputError(f"{parameter.name} is not initialised yet; run one forward pass before recording")
            parameter.place(self.mesh, self.options.placement)

    def _close_last(self, error: BaseException | None) -> None:
        """A loop that ended well before its last step says so, or its capture would look like a killed job's."""
        well, last, published = _ends_well(error), self._steps[-1], len(self.written)
        self._close(error, ended_early=well and self._life.index < last)
        if well and 0 < published == len(self.written):
            # A further forward pass had the previous step published, and came to nothing.
            amend_header(self.folder / file_name(self.written[-1], self.mesh.rank), self._run, {"ended_early": True})

    def _close(self, error: BaseException | None, ended_early: bool = False) -> None:
        step = self.step
        for namespace in list(self._watches):
            self._unwatch(namespace)
        if step is None:
            return
        whole = self._life.updated and self.turns.are_all_taken
        aborted = None if whole or _ends_well(error) else brief(error)
        if aborted is None and not (self._life.differentiated or self._life.updated):
            step.file.discard()
            self.step = None
            return
        if self._life.updated:
            step.leave_for_later(self.turns.waiting(self.parameters))
        if aborted is None:
            step.take_gradients()
        header: dict[str, Any] = {"step": self._life.index, "rank": self.mesh.rank, "world_size": self.mesh.world_size}
        header |= {"mesh": self.mesh.header(), "run": self._run, "last_step": self._steps[-1]}
        header |= self.guide.header()
        if self._replayed is not None:
            header |= {"copied": self._replayed.copied, "last_step": self._replayed.last_step}
        if ended_early:
            header["ended_early"] = True
        step.publish(header, updated=self._life.updated and aborted is None, aborted=aborted)
        self.step = None
        if not self.written and aborted is None and self._replayed is None:
            for message in gaps(step, self.options):
                self._say_once(message)
        self.written.append(self._life.index)

    def _say_once(self, message: str) -> None:
        if self.mesh.rank == 0:
            say(message)

    def _watch(self, namespace: str, observers: dict[str, Observer]) -> None:
        if namespace not in self._watches:
            self._watches[namespace] = Watch(
                namespace.partition(":")[0], {name: self.guarded(f) for name, f in observers.items()}
            )

    def _unwatch(self, namespace: str) -> None:
        if namespace in self._watches:
            self._watches.pop(namespace).close()

    def _stop(self) -> None:
        self._life.move(Phase.OVER)
        step, self.step = self.step, None
        try:
            if step is not None:
                step.file.discard()
                self._stopped = step
        finally:
            if self.failure is None:
                self.release()

    def release(self) -> None:
        """Takes every hook away. After a failure this waits for the end, since a kernel cannot remove itself."""
        for namespace in list(self._watches):
            self._unwatch(namespace)
        if self._stopped is not None:
            self._stopped.contributions.unwatch()
        self.on_done()


def _ends_well(error: BaseException | None) -> bool:
    """Leaving a loop early through a generator or sys.exit(0) is no failure."""
    return error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
