"""Takes the script through its steps: each either with the job's microbatches one by one, or as one joined batch."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import brief
from ..model.modules import has_compiled_code
from ..patching import Patches
from ..pins.batches import RestoreBatches
from ..pins.microbatches import are_same, checksum_of
from ..pins.pin import Pin
from ..pins.setup import DescribeSetup
from ..recording.calls import Invocation
from ..recording.events import Events
from ..recording.graph import is_in_backward
from ..recording.losses import root_tensor
from ..recording.operators import Observer, Watch
from ..recording.step import Step
from .groups import pieces_of
from .noise import Noise
from .own_microbatch import OwnMicrobatch
from .passes import NotRepeatableError
from .repeater import Repeater
from .replay import Outcome, StepReplay
from .weighing import has
from .wide_loss import WideLoss

_COARSE = {torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.int8}


class Restarts(Protocol):
    """The ways in which the reference can be run anew."""

    def join_batches(self, why: str) -> NoReturn: ...

    def regroup(self, why: str) -> NoReturn: ...

    def take_per_pass(self, microbatches: int) -> NoReturn: ...


class Stepper(Pin):
    def __init__(
        self,
        batches: RestoreBatches,
        folder: Path,
        restarts: Restarts,
        factor: float | None,
        setup: DescribeSetup | None,
    ) -> None:
        """`factor` is that of the job's gradients over the sums of their contributions.

        There is a `setup` where the job may be of another command, and so have other kernels.
        """
        super().__init__(batches.run)
        self._setup = setup
        self._repeats: bool | None = None  # whether a joined pass gives the same bits when it is made again
        self._batches, self._folder, self._restarts = batches, folder, restarts
        self._factor = factor or 1 / len(batches.ranks)
        self.outcomes: list[Outcome] = []  # of the steps that took the microbatches one by one
        self._replay: StepReplay | None = None
        self._noise, self._wide = Noise(), WideLoss()  # of a joined step
        self._own: OwnMicrobatch | None = None
        self._backwards = 0  # of the script, in this step
        self._obstacle: str | None = None
        self._is_busy = False  # with passes that the script does not know of
        self._quantising: Watch | None = None

    def attach(self, events: Events) -> None:
        """After the recording's own hooks, so that the backward passes that are added are recorded too."""
        self._repeater = Repeater(self._batches, events, torch.autograd.backward)
        Patches().wrap(torch.autograd, "backward", self._backward)

    def begin_step(self) -> None:
        is_replayed = self.run.is_recorded and not self._batches.is_joining
        self._replay = StepReplay(self._batches, self._folder, self._repeater, self._factor) if is_replayed else None
        self._noise, self._wide, self._own, self._backwards, self._obstacle = Noise(), WideLoss(), None, 0, None

    def before_model(self, invocation: Invocation) -> None:
        step, replay = self.run.session.step, self._replay
        if self._is_busy or step is None:
            return
        if replay:
            replay.loop_changes.loop_stops()
        leader = replay.leader if replay and not self._obstacle else None
        if self._own is None and (leader or (replay is None and not step.is_staged)):
            device, is_cut = step.parameters[0].tensor.device, self._batches.first_rank.is_cut
            wide = self._wide if replay is None and self.outcomes else None
            self._own = OwnMicrobatch(leader.saved if leader else None, device, is_cut, wide)
            if replay:
                replay.begin_group(step)
        self._batches.replayed = None
        if own := self._own:
            self._attempt(lambda: own.before_model(invocation))
        if leader and self._own:
            self._batches.replayed = leader.forwards(len(self._own.forwards) - 1)
        if replay is None and self.outcomes and self._quantising is None:
            observers: dict[str, Observer] = {
                "copy_": lambda given: self._note_cast(given["src"], given["self"].dtype),
                "_to_copy": lambda given: self._note_cast(given["self"], given.get("dtype")),
                **dict.fromkeys(("round", "round_"), lambda _: self._note_quantising()),
            }
            is_eager = not has_compiled_code(self.run.session.modules)
            self._quantising = Watch("aten", observers, in_this_thread=is_eager)

    def after_model(self, invocation: Invocation) -> None:
        if self._quantising:
            self._quantising.close()
            self._quantising = None
        step = self.run.session.step
        if self._replay is None and step and not step.precision.is_narrow():
            self._own = None  # there is nothing to measure
        if self._replay and not self._is_busy:
            self._replay.loop_changes.loop_goes_on()
            self._replay.has_other_kernels = bool(self._setup and self._setup.graph != self._batches.first_rank.graph)
        if self._own and not self._is_busy:
            self._own.after_model(invocation)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._own:
            self._own.end_loss()
        step, replay = self.run.session.step, self._replay
        if step is None or replay is None:
            return
        count, all_ranks = self._backwards, len(replay.pieces)
        if self._setup:
            self._setup.microbatches = count
        if count != len(replay.groups):
            if count and all_ranks % count == 0 and not self._batches.is_settled:
                self._restarts.take_per_pass(all_ranks // count)
            self._restarts.regroup(
                f"it makes {count} backward passes in a step, and the job's ranks {all_ranks} together"
            )
        if replay.outcome.is_sum and step.changes.touched_gradients:
            self._obstacle = self._obstacle or "the loss is a sum, and its gradients are scaled afterwards"
        if self._obstacle:
            self._restarts.join_batches(self._obstacle)
        if self._batches.joins_from == math.inf:
            self.expect_no_guess()

    def expect_no_guess(self) -> None:
        """For when no joined step will follow, which alone could bear one out."""
        for outcome in [*self.outcomes, *([self._replay.outcome] if self._replay else ())]:
            if outcome.guessed:
                self._restarts.join_batches(
                    f"the loss is divided by {outcome.guessed:g}, which may be a constant or grow with the batch (take "
                    "the batch's size from a tensor in the loss's code, if it is meant to)"
                )

    def end_step(self, step: Step) -> dict[str, Any]:
        fields: dict[str, Any] = {"noise": self._noise.header(), "repeats": self._repeats}
        if self._replay:
            self.outcomes.append(outcome := self._replay.outcome)
            noise = {} if outcome.same_bits else outcome.noise.header()
            fields = {"microbatches": outcome.microbatches, "same_bits": outcome.same_bits, "noise": noise}
            self._replay.loop_changes.loop_stops()
            names = sorted(self._replay.loop_changes.names) if len(self._batches.ranks) > 1 else []
            fields["of_one_rank"] = [f"updated_buffer/{name}" for name in names]
        elif self.outcomes and not self._obstacle:
            fields["wide_loss"] = self._wide.holds_for(pieces_of(self._batches.ranks, self._folder, self.run.index))
        return {name: value for name, value in fields.items() if value}

    def _backward(self, backward: Callable[..., None], tensors: Any, weights: Any = None, *a: Any, **k: Any) -> None:
        step, replay, own = self.run.session.step, self._replay, self._own
        if self._is_busy or step is None or self.run.session.is_updated or is_in_backward():
            return backward(tensors, weights, *a, **k)
        self._backwards += 1
        weights = k.pop("grad_tensors", weights)
        root = root_tensor(tensors, weights)
        if own:
            own.end_loss()
        if own is None or root is None:
            self._own, self._obstacle = None, self._obstacle or "a backward pass does not start from the model's loss"
            return backward(tensors, weights, *a, **k)
        own.take_root(root)
        self._is_busy = True
        try:
            if replay:
                replay.loop_changes.loop_stops()
            scaled = self._attempt(lambda: replay.root_for(step, own, root)) if replay else None
            backward(root if scaled is None else scaled, None, *a, **k)
            if replay is None:
                gradients = step.contributions.latest
                repeat = partial(own.repeat, 1, self._repeater.backward)
                self._noise.measure(step, self._repeater, gradients, repeat)
                if self._setup and self._repeats is None and self._noise.header():
                    self._repeats = are_same(
                        checksum_of(gradients), checksum_of(self._repeater.gradients_of(step, repeat) or {})
                    )
            elif not self._obstacle:
                self._attempt(lambda: replay.end_group(step, own))
                replay.loop_changes.loop_goes_on()
        finally:
            self._is_busy, self._own = False, None
            step.clips.by_hand.saw_norm = False  # none of those was the script's

    def begin_backward(self, root: Tensor | None) -> None:
        """A joined batch would be divided by too little where the script's size of a batch is a constant."""
        step, size = self.run.session.step, self.outcomes[-1].size if self.outcomes else None
        own = step.found_loss.roots[-1] if step and step.found_loss and self._replay is None else None
        if (
            own
            and size
            and has(own.terms.divisors, size)
            and not has(own.terms.divisors, size * self._batches.per_pass)
        ):
            first = pieces_of(self._batches.ranks, self._folder, self.run.index)[0]
            if has(first.saved.root.terms.divisors, size):
                self.run.caveat("batches", "its loss is divided by a constant size of the batch")

    def _attempt(self, action: Callable[[], Any]) -> Any:
        """The step goes on after an obstacle, since its number of microbatches may be the real cause."""
        try:
            return action()
        except Exception as error:
            if self._own:
                self._own.end_loss()
            why = str(error) if isinstance(error, NotRepeatableError) else f"that raised {brief(error)}"
            self._own, self._obstacle = None, self._obstacle or why
        return None

    def _note_cast(self, source: Tensor | float, target: torch.dtype | None) -> None:
        """The dispatcher may pass a number where a tensor is declared."""
        if isinstance(source, Tensor) and target in _COARSE and source.dtype not in _COARSE:
            self._note_quantising()

    def _note_quantising(self) -> None:
        self.run.caveat("batches", "the model quantises, with scales that may come from the whole batch")
