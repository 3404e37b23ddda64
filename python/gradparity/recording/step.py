"""Records the stages of one training step, as the hooks report them."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import RecordingError
from ..model.mesh import TOKENS, Mesh, MeshSource
from ..model.modules import Named, Stages, layout_dependent
from ..model.optimizers import among, describe_optimizer, held_tensors, state_of
from ..model.parameters import Parameter, ask, find_buffers
from ..model.tensors import Part, UnreadableError, as_real, is_pending, part_of
from ..registry import active, first
from ..routing import stored
from ..routing.choices import Share
from ..routing.routers import Routers
from .audit import Audit
from .batch import Batch
from .buffers import BufferWatch
from .calls import Call, Plan
from .changes import Changes
from .clipping import Clip, Clips, HandClip, MeasuredNorm
from .contributions import Contributions, Guard
from .found_loss import FoundLoss
from .handles import Handles
from .lifecycle import LifeCycle, Phase
from .lines import user_line
from .losses import Losses, scalar
from .options import Options
from .precision import Precision, casts_buffers
from .store import Store
from .trace import CollectiveTrace


class EngineUpdate(NamedTuple):
    """What an engine says of the update that it has just made."""

    max_norm: float | None  # of its L2 clip over all gradients
    norm: Tensor | float | None  # as it computed that, without a loss scale
    skipped: bool = False


class Step:
    def __init__(
        self,
        path: Path,
        life: LifeCycle,
        modules: list[Named],
        parameters: list[Parameter],
        mesh: Mesh,
        options: Options,
    ) -> None:
        self.modules, self.parameters, self.mesh, self.options = modules, parameters, mesh, options
        self._life = life
        self.warnings = [] if options.is_pinned else list(layout_dependent(modules, mesh.size("data")))
        self.losses = Losses()
        self.found_loss = FoundLoss(life) if options.finds_loss else None
        self.precision = Precision(modules, parameters)
        self.trace = CollectiveTrace(life, mesh, parameters, self._reduced_by_hand)
        self.trace.may_follow_unseen_calls = options.is_pinned and life.index == 0
        self.clips = Clips(HandClip(parameters, mesh.world_size, self._begin_hand_clip))
        self.changes = Changes(parameters)
        self.handles = Handles(life.index)
        self.audits: list[Audit] = []
        self.lines: dict[str, str] = {}  # as the header has them
        self.entered: set[str] = set()  # the modules with parameters that have run
        self.idle_copies: list[Parameter] = []
        self.reduced_in_update = False  # by the optimizer, which got each rank's own gradients
        self.had_gradients: set[str] = set()  # after the last backward pass
        self.updating: list[Parameter] = []  # by a plain optimizer, just now
        self.routers = Routers()
        self.has_scaler = False
        self._buffers = BufferWatch(modules, options.is_pinned)
        self.left_for_later: list[str] = []
        self.loss_scale = 1.0
        self.late_divisor = 1.0
        self.loss_partial: dict[str, str] = {}
        self.skipped = False
        self.in_scaler = False  # a loss scaler is stepping the optimizer, which may then unscale for itself
        self.optimizers: list[dict[str, Any]] = []  # as the header describes them
        self._unscaled: set[str] = set()
        self._taken: dict[str, set[str]] = {"grad": set(), "clipped": set()}
        self._trained: set[str] = set()
        self.devices: Counter[str] = Counter()  # the gradients' elements, by type of device
        self._measured: MeasuredNorm | None = None
        self.state_complete = True
        self._buffers_due = casts_buffers(modules)
        # Last, since it opens the file, which nothing would remove if an adapter failed above.
        self.store = Store(path, parameters, options)
        self.file, self.left_out, self.offered = self.store.file, self.store.left_out, self.store.offered
        self.batch = Batch(mesh, options, self.store.wants, self.left_out)
        self.contributions = Contributions(self.file, mesh, "accumulate" in options.precision, options.reshaping)

    def begin(self, forward_has_run: bool) -> None:
        self._wait_for_devices()
        for parameter in self.parameters:
            self.store.put(f"param/{parameter.name}", parameter.value)
        # Later buffers may hold statistics of a rank's own rows.
        if not forward_has_run and not (self.options.is_pinned and self._life.index > 0):
            self._take_buffers(lambda _, __: True)

    @property
    def is_staged(self) -> bool:
        """Whether forward and backward passes may come out of turn."""
        return self.mesh.size("pipeline") > 1 or isinstance(self.modules[0].module, Stages)

    def begin_forward(self, call: Call, plan: Plan) -> None:
        if self.is_staged:
            self._life.name_microbatch(call.number)
        self.trace.after_model = False
        self.batch.begin_call(call, plan)
        self.routers.begin_forward(plan.sources, call.length)
        if self.found_loss:
            self.found_loss.begin_forward(call.inputs)

    def resume(self, microbatch: int, by_hand: bool = False) -> None:
        """The backward pass under way is that microbatch's."""
        self._life.name_microbatch(microbatch)
        self.contributions.relabel(microbatch, by_hand)

    def end_forward(self) -> None:
        self.routers.end_forward()
        self.trace.after_model = not self.is_staged
        call = self.batch.call
        if call.rows and not (self.options.is_pinned or self.options.sketch) and self.options.wants("routing/"):
            share = Share(self.routers.choices, call.length, call.cut.positions if call.cut else None)
            for entry in stored.entries(call.stage, call.number, call.rows, share):
                self.file.add(*entry)
        if self._buffers_due:
            self._buffers_due = False
            self._take_buffers(lambda key, buffer: self.file.dtype_of(key) not in (None, buffer.dtype))

    def begin_backward(self, root: float, tensor: Tensor | None = None) -> None:
        if self.changes.clip_line and not self._life.updated:
            self.lines["early_clip"] = self.changes.clip_line
        self._forget_gradients()
        self._unscaled.clear()
        self.trace.backward_line, self.trace.after_model = user_line(), False
        if tensor is None and self.is_staged:
            return  # it begins with what the next stage sent
        self.losses.backward.append(root / self.loss_scale)
        if self.found_loss:
            self.found_loss.begin_backward(tensor, self.loss_scale)
            if tensor is not None and is_pending(tensor):
                self.loss_partial = dict(part_of(tensor, self.mesh).layout.partial)

    def end_backward(self) -> None:
        self.batch.end_backward()
        self.had_gradients = {p.name for p in self.parameters if p.unit is None and p.tensor.grad is not None}

    def watch_contributions(self, guard: Guard, several_optimizers: bool) -> None:
        if not self.options.balance:
            return
        microbatch = self._life.microbatch or 0
        self.contributions.write(before=microbatch)
        due = [
            p for p in self.parameters if self.options.wants(f"grad/{p.name}") and p.name not in self._taken["clipped"]
        ]
        # One loss's backward pass may reach another optimizer's parameters, whose gradients the loop then clears.
        cleared = {p.name for p in due if p.unit is None and p.raw_gradient() is None} if several_optimizers else set()
        if cleared and (self._life.updated or self.contributions.latest.keys() - cleared):
            self.contributions.forget(cleared)
        self.contributions.watch(due, microbatch, 1 / self.loss_scale, guard)

    def unscaled(self, optimizer: Optimizer) -> None:
        self._unscaled |= {parameter.name for parameter in among(self.parameters, held_tensors(optimizer))}

    def take_gradients(self, tensors: list[Tensor] | None = None) -> None:
        """Those of these tensors, or all, unless they have been taken already."""
        self._take_gradients("grad", self.parameters if tensors is None else among(self.parameters, tensors))

    def leave_for_later(self, tensors: list[Tensor]) -> None:
        """Optimizers that take turns leave each other's gradients half made, so each one's count at its own step."""
        self.left_for_later = [p.name for p in among(self.parameters, tensors) if p.tensor.requires_grad]
        self.contributions.forget(self.left_for_later)
        for name in self.left_for_later:
            self.store.drop(f"grad/{name}")
            self._trained.discard(name)
        self._taken["grad"].update(self.left_for_later)

    def before_own_clip(self) -> None:
        self.changes.add_clip()
        self.clips.marked = True
        self.take_gradients()

    def before_value_clip(self, tensors: list[Tensor]) -> None:
        self.changes.add_clip()
        self.clips.by_value = True
        self.take_gradients(tensors)

    def declare_threshold(self, max_norm: float) -> None:
        self.clips.declared = Clip([parameter.name for parameter in self.parameters], max_norm)

    def begin_clip(self, tensors: list[Tensor], max_norm: float = 0, norm_type: float = 2) -> None:
        if self._only_measures(tensors, max_norm, norm_type):
            return
        self.changes.add_clip()
        if self.clips.by_hand.started and not self.clips.by_norm:
            self._forget_gradients()  # a real clip follows, so that scaling was part of the gradient
        self.take_gradients(tensors)

    def end_clip(self, tensors: list[Tensor], max_norm: float, norm_type: float, norm: Tensor) -> None:
        names = [parameter.name for parameter in among(self.parameters, tensors)]
        if not names:
            return
        value: Tensor | None = norm
        if is_pending(norm):
            # The clip has had to reduce it, and the trace knows where that all-reduce left the sum of powers.
            powers = self.trace.clip_scalar
            value = powers if powers is None or norm_type == torch.inf else scalar(powers) ** (1 / norm_type)
        if not self._only_measures(tensors, max_norm, norm_type):
            self.clips.add(Clip(names, max_norm, norm_type, None if value is None else scalar(value)))
        elif value is not None:
            self._measured = MeasuredNorm(scalar(value), self.parameters)

    def _only_measures(self, tensors: list[Tensor], max_norm: float, norm_type: float) -> bool:
        """An infinite threshold is a way to ask for the norm, and the loop may go on to change the gradients."""
        if max_norm != math.inf or norm_type != 2 or self._taken["grad"]:
            return False
        given = {parameter.name for parameter in among(self.parameters, tensors)}
        return all(p.name in given for p in self.parameters if p.raw_gradient() is not None)

    def before_update(self, optimizer: Optimizer, later: list[Tensor]) -> None:
        """`later` are the tensors of the optimizers that have yet to step."""
        held = among(self.parameters, held_tensors(optimizer))
        waiting = {parameter.name for parameter in among(self.parameters, later)} - {p.name for p in held}
        # Also those that no optimizer holds, since the loop may zero them next.
        due = [parameter for parameter in self.parameters if parameter.name not in waiting]
        if not self.in_scaler:
            self.unscaled(optimizer)  # whatever they hold now is what the optimizer gets
        self._take_gradients("grad", due)
        self._take_gradients("clipped", due)
        self._describe(optimizer)
        self._excuse_dropped(held)
        self.updating = held
        self.trace.begin_update()

    def _excuse_dropped(self, held: list[Parameter]) -> None:
        """A loop holds some weights still by setting their gradients to None. One that clears them all has a fault."""
        dropped = [p.name for p in held if p.name in self.had_gradients and p.raw_gradient() is None]
        if dropped and any(p.raw_gradient() is not None for p in held):
            self.contributions.forget(dropped)
            text = f"the loop sets some gradients to None before the update, such as that of {dropped[0]}"
            self.audits.append(Audit("dropped", text))

    def before_inner_update(self, optimizer: Optimizer) -> None:
        """An engine has unscaled and clipped the gradients of what this optimizer holds just now."""
        self.unscaled(optimizer)
        self._take_gradients("clipped", among(self.parameters, held_tensors(optimizer)))
        self._describe(optimizer)

    def end_engine_update(self, outcome: EngineUpdate) -> None:
        self.skipped = outcome.skipped
        if not self.clips.by_norm and not outcome.skipped:
            self.changes.add_clip()
            norm = None if outcome.norm is None else scalar(outcome.norm)
            self.clips.add(Clip([p.name for p in self.parameters], outcome.max_norm or math.inf, 2.0, norm))

    def has_moved_weights(self) -> bool:
        return not self.skipped and any(entry["settings"].get("lr") != 0 for entry in self.optimizers)

    def _describe(self, optimizer: Optimizer) -> None:
        entries: list[dict[str, Any]] = [
            entry | {"at": user_line()} for entry in describe_optimizer(optimizer, self.parameters)
        ]
        self.optimizers += entries
        if others := sum(entry.get("others", 0) for entry in entries):
            self.warnings.append(
                f"{type(optimizer).__name__} holds {others} tensors that are not the model's parameters, "
                "and go unchecked"
            )

    def take_state(self, optimizer: Optimizer) -> None:
        for parameter in among(self.parameters, held_tensors(optimizer)):
            for slot, values, number in state_of(optimizer, parameter):
                key = f"state/{parameter.name}/{slot}"
                if values is None:
                    self.left_out[key] = "it is not a tensor or a number"
                elif key not in self.file:
                    self.store.put(key, partial(parameter.state, values), {"number": True} if number else {})
                self.state_complete &= key in self.file

    def take_rest(self, updated: bool, aborted: str | None) -> None:
        """The step has ended."""
        if updated:
            self._take_updated()
        self._take_passes(aborted)
        # Here and not earlier, since the loop may log its threshold after the update.
        for key, norm in self.described_clips()[1].items():
            self.store.put_whole(key, norm, {})

    def excluded(self) -> list[str]:
        """The trained parameters whose gradients were not wanted."""
        return sorted(name for name in self._trained if not self.options.wants(f"grad/{name}"))

    def described_clips(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The header's fields, and the norms by key. A norm cannot be checked against some of the gradients."""
        return ({}, {}) if self.excluded() else self.clips.describe(self._trained)

    def _take_updated(self) -> None:
        self._wait_for_devices()
        for parameter in self.parameters:
            self.store.put(f"updated/{parameter.name}", parameter.value)
        for name, buffer in self._buffers.updated():
            self._put_buffer("updated_buffer", name, buffer)
        for name in self._buffers.changed_unsaved() if self.mesh.world_size > 1 else ():
            if self.options.wants(key := f"updated_buffer/{name}"):
                self.left_out[key] = "it changed, but no checkpoint holds it, so it may be a rank's own"

    def _take_passes(self, aborted: str | None) -> None:
        """What the microbatches have left: rows, contributions and losses."""
        data_axes = self.mesh.names(*TOKENS)
        reduction = self.options.data_reduction or self._found_reduction()
        # After an error, a rank's rows and loss are complete only if it got as far as the gradients.
        complete = aborted is None or bool(self._taken["grad"])
        scale = 1 / self.loss_scale / (self.mesh.size(*TOKENS) if reduction == "avg" else 1)
        if not self.found_loss:  # which the judge takes at the scale that the balance shows
            scale /= self.late_divisor
            self.losses.backward = [root / self.late_divisor for root in self.losses.backward]
        for key, part, fields in self.batch.inputs():
            if complete or not key.startswith("input/"):
                self.store.add(key, part, fields)
        for key, output, fields in self.batch.outputs(scale) if complete else ():
            if isinstance(output, Part):
                self.store.put(key, output, fields)
            elif self.store.wants(key):
                for sketch in output:
                    self.file.add(key, sketch.values, sketch.fields | fields)
        if aborted is None:
            self._wait_for_devices()
            self.contributions.write()
        if self.found_loss:
            self.found_loss.log_into(self.losses)
        partials = {"tokens": dict.fromkeys(data_axes, "sum"), "loss": dict.fromkeys(data_axes, reduction)}
        partials["loss"] |= self.loss_partial
        # A tensor axis with rows of its own adds its ranks' losses up, unless each has gathered the output first.
        complete &= not self.batch.has_part_of_the_rows
        for key, values in self.losses.values().items() if complete else ():
            self.store.put_whole(key, values, {"partial": partials[key]} if partials.get(key) else {})

    def _found_reduction(self) -> str:
        return first(adapter.data_reduction(self.modules) for adapter in active(MeshSource)) or "avg"

    def _begin_hand_clip(self) -> None:
        self.changes.add_clip()
        self.take_gradients()

    def _reduced_by_hand(self) -> None:
        if self._life.phase is not Phase.SYNC:
            return
        if self.clips.by_norm:
            self.lines["clip_before_sync"] = self.changes.clip_line
        else:
            if self.clips.by_hand.started:
                self._forget_gradients()
            self.clips.by_hand.saw_norm = False

    def _forget_gradients(self) -> None:
        for name in self._taken["grad"]:
            self.store.drop(f"grad/{name}")
        self._taken["grad"].clear()
        self._trained.clear()
        self.clips.forget()

    def _take_gradients(self, kind: str, parameters: list[Parameter]) -> None:
        self.handles.use([parameter.raw_gradient() for parameter in parameters], "the clip or the optimizer")
        self._wait_for_devices()
        measured, self._measured = self._measured, None
        if measured is not None and measured.still_holds() and self.clips.logged_norm is None:
            self.clips.logged_norm = measured.norm
        for parameter in parameters:
            name, key = parameter.name, f"{kind}/{parameter.name}"
            if name in self._taken[kind]:
                continue
            self._taken[kind].add(name)
            try:
                gradient = parameter.gradient() if kind == "grad" else parameter.clipped()
            except UnreadableError as error:
                raise RecordingError(f"cannot record {key}: {error}") from None
            # A rank that holds nothing of a parameter counts it too, so that all ranks describe the same clips.
            if parameter.tensor.requires_grad or gradient is not None:
                self._trained.add(name)
            if gradient is not None:
                self.devices[gradient.values.device.type] += gradient.values.numel()
                scaled = self.loss_scale != 1 and name not in self._unscaled
                self.store.put(key, gradient, {"scale": 1 / self.loss_scale} if scaled else {})
                if key in self.left_out:
                    raise RecordingError(f"cannot record {key}: {self.left_out[key]}; exclude it to go on without")
            elif kind == "grad" and parameter.tensor.requires_grad and self.store.wants(key):
                value = as_real(parameter.value())
                self.store.add(key, value, {}, absent=True)

    def _take_buffers(self, due: Callable[[str, Tensor], bool]) -> None:
        for name, buffer in find_buffers(self.modules).items():
            key = f"buffer/{name}"
            if due(key, buffer):
                self.file.drop(key)
                self._put_buffer("buffer", name, buffer)

    def _put_buffer(self, kind: str, name: str, buffer: Tensor) -> None:
        outer = ask(self.options.placement, name, buffer, self.mesh)
        self.store.put(f"{kind}/{name}", partial(part_of, buffer, self.mesh, outer))

    def _wait_for_devices(self) -> None:
        """Wrappers finish their work on streams of their own."""
        for device in {parameter.tensor.device for parameter in self.parameters}:
            if device.type not in ("cpu", "meta"):
                torch.accelerator.synchronize(device)
