"""The pin `rng`: the numbers that PyTorch's generators gave, such as dropout's masks and a diffusion step's noise."""

import pickle
from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..recording.calls import Call, Plan
from ..recording.graph import is_in_backward
from ..recording.lines import shown_site
from ..recording.replay_support import ReplaySupport
from ..recording.step import Step
from ..registry import active, first
from . import stitching
from .batches import RestoreBatches, SaveBatches
from .draws import Draw, RngRecorder
from .generators import Generators, generator_state
from .pin import Pin
from .saved_inputs import STEPS_AHEAD, SavedInputs, Site


class SaveRng(Pin):
    def __init__(self, batches: SaveBatches) -> None:
        super().__init__(batches.run)
        self._batches = batches
        self._recorder = RngRecorder(self._on_draw)
        self._sites: Counter[Site] = Counter()
        self._state: Tensor | None = None  # of PyTorch's generator in a forward pass, after all draws that were seen
        self._others: bytes | None = None  # the other generators' state, since this microbatch's data came

    def begin_step(self) -> None:
        session = self.run.session
        device = session.parameters[0].tensor.device.type
        if what := first(adapter.hidden_draws(session.modules, device) for adapter in active(ReplaySupport)):
            why = f"random numbers that cannot be drawn again come from {what}"
            self.run.caveat("rng", why)
            self._batches.inputs.obstacles.setdefault(self.run.start, why)

    def begin_forward(self, call: Call, plan: Plan) -> Plan:
        fetched, self._batches.at_last_batch = self._batches.at_last_batch, None
        self._others, self._state = self._others or _others_in(fetched or Generators.take()), self._generator()
        return plan

    def end_forward(self, step: Step) -> None:
        self._look_for_hidden_draws()
        self._state = None

    def begin_backward(self, root: Tensor | None) -> None:
        # A dataset may well use them.
        if self._others and not self._batches.at_last_batch and self._others != _others_in(Generators.take()):
            self.run.caveat("rng", "the step draws from Python's or NumPy's generator, which cannot be joined")
        self._others = None

    def after_update(self) -> None:
        self._batches.inputs.counts.setdefault(self.run.index, {}).update(self._sites)

    def _look_for_hidden_draws(self) -> None:
        if self._state is not None and not self._state.equal(self._generator()):
            self.run.caveat("rng", "a kernel of the model draws random numbers of its own, which cannot be joined")

    def _generator(self) -> Tensor:
        return generator_state(self.run.session.parameters[0].tensor.device)

    def _on_draw(self, draw: Draw, _: torch.device) -> None:
        if is_in_backward():  # a checkpoint repeats an earlier draw
            return
        if self._state is not None:
            if not draw.state.equal(self._state):
                self._look_for_hidden_draws()
            self._batches.forward.draws.append(draw)
            if (step := self.run.session.step) and step.mesh.size("tensor") > 1 and "draw" not in step.lines:
                state = blake2b(draw.state.numpy().tobytes(), digest_size=8).hexdigest()
                step.lines |= {"draw": draw.at, "draw_state": state}
            self._state = self._generator()
            return
        site = shown_site()
        self._sites[site] += 1
        if self.run.index + STEPS_AHEAD >= self.run.start:
            self._batches.inputs.draws[site, self._sites[site] - 1] = draw


class RestoreRng(Pin):
    def __init__(self, batches: RestoreBatches) -> None:
        super().__init__(batches.run)
        self._batches = batches
        self._recorder = RngRecorder(self._on_draw)
        self._sites: Counter[Site] = Counter()
        self._job_sites: dict[Site, Site] = {}  # by this run's
        self._repeats: dict[tuple[Any, ...], Callable[[], Tensor | None]] = {}  # by the state that a draw began with
        self._drawn: int | None = None  # in the forward pass under way

    def begin_step(self) -> None:
        if self.run.is_recorded:
            self._repeats.clear()

    def begin_forward(self, call: Call, plan: Plan) -> Plan:
        self._drawn = 0
        return plan

    def end_forward(self, step: Step) -> None:
        self._drawn = None

    def _on_draw(self, draw: Draw, device: torch.device) -> Tensor | None:
        key, matches = (draw.operator, draw.shape, draw.state.numpy().tobytes()), self._batches.matches
        if self._is_as_in_the_job(draw):
            self._drawn = (self._drawn or 0) + 1
            self.run.restored("rng")
            return None
        if is_in_backward() or self._batches.is_repeating:
            repeat = self._repeats.get(key, lambda: None)
        elif self._drawn is not None:
            guesses = self._batches.joins_from == 0  # since there is no other step to go by
            repeat = (
                partial(stitching.by_rows, draw, device, matches, self._drawn, guesses) if matches else lambda: None
            )
            self._repeats[key], self._drawn = repeat, self._drawn + 1
        else:
            repeat = self._repeats[key] = self._outside_the_model(draw, device)
        try:
            values = repeat()
        except RuntimeError:  # as for the state of another kind of device
            values = None
        # A pass that is repeated by itself gets the job's generator states, and its data however that was drawn.
        run, is_needed = self.run, self._batches.is_joining or len(self._batches.ranks[0]) > 1
        if values is not None:
            run.restored("rng")
        elif is_needed and run.session.step is not None and not run.session.is_updated:
            path, line = shown_site()
            run.caveat("rng", f"the random numbers drawn at {Path(path).name}:{line} have no counterpart in the job")
        return values

    def _is_as_in_the_job(self, own: Draw) -> bool:
        forwards = self._batches.replayed or []
        if self._drawn is None or is_in_backward() or len(forwards) != 1 or self._drawn >= len(forwards[0].draws):
            return False
        return forwards[0].draws[self._drawn].state.equal(own.state)

    def _outside_the_model(self, draw: Draw, device: torch.device) -> Callable[[], Tensor | None]:
        site, batches = shown_site(), self._batches
        self._sites[site] += 1
        if batches.regrouping:
            return self._dealt(draw, device, self._job_site(site), self._sites[site] - 1)
        theirs = batches.saved(lambda saved: saved.draws, site, self._sites[site] - 1)
        if theirs is None:
            return lambda: None
        # A loop that makes its own batch, or names its size, asks for one rank's rows.
        sizes = {forward.rows for forwards in batches.first_rank.forwards.values() for forward in forwards}
        alone = len(theirs) > 1 and bool(draw.shape) and draw.shape[0] in sizes and theirs[0].shape == draw.shape
        differ = not all(each.state.equal(theirs[0].state) for each in theirs)
        widen = alone and self._recorder.in_factory and (differ or batches.joined)
        batches.joined |= widen
        return partial(stitching.by_ranks, draw, device, theirs, widen)

    def _job_site(self, own: Site) -> Site:
        """Where the lines are others, as after an edit, the job's are taken in the order of their use."""
        theirs = dict.fromkeys(site for site, _ in self._batches.first_rank.draws)
        unused = (site for site in theirs if site not in self._sites and site not in self._job_sites.values())
        return self._job_sites.setdefault(own, own if own in theirs else next(unused, own))

    def _dealt(self, own: Draw, device: torch.device, site: Site, number: int) -> Callable[[], Tensor | None]:
        assert self._batches.regrouping is not None
        ranks = self._batches.leaders

        def draw_of(saved: SavedInputs, number: int) -> Draw | None:
            draw = saved.draws.get((site, number))
            return draw if draw and (draw.operator, draw.shape[1:]) == (own.operator, own.shape[1:]) else None

        def width(theirs: Draw) -> Fraction:
            return (
                Fraction(own.shape[0], theirs.shape[0])
                if own.shape and all((*own.shape, *theirs.shape))
                else Fraction(1)
            )

        draws = [draw for saved in ranks if (draw := draw_of(saved, number)) and draw.shape == own.shape]
        if len(draws) == len(ranks) > 1 and all(draw.state.equal(draws[0].state) for draw in draws):
            return partial(draws[0].again, device)
        dealt = self._batches.regrouping.deal(ranks, draw_of, site, number, width)
        return partial(stitching.by_shares, own, device, dealt or [])


def _others_in(generators: Generators) -> bytes:
    return pickle.dumps((generators.python, generators.numpy))
