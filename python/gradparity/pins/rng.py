"""The pin `rng`: the numbers that PyTorch's generators gave, such as dropout's masks and a diffusion step's noise."""

import pickle
import random
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..recording.calls import Call, Plan
from ..recording.step import Step
from . import stitching
from .batches import RestoreBatches, SaveBatches, is_distributed
from .draws import Draw, RngRecorder, call_site, generator_state
from .pin import Pin
from .saved_inputs import STEPS_AHEAD, Site


class SaveRng(Pin):
    def __init__(self, batches: SaveBatches) -> None:
        super().__init__(batches.run)
        self._batches = batches
        self._recorder = RngRecorder(self._on_draw)
        self._sites: Counter[Site] = Counter()
        self._state: Tensor | None = None  # of PyTorch's generator in a forward pass, after all draws that were seen
        self._others: tuple[int, bytes] | None = None  # the batches so far, and the other generators' state

    def begin_forward(self, call: Call, plan: Plan) -> Plan:
        self._others, self._state = (self._batches.count, _other_generators()), self._generator()
        return plan

    def end_forward(self, step: Step) -> None:
        if self._state is not None and not self._state.equal(self._generator()):
            why = "a kernel of the model draws random numbers of its own, which the reference cannot be given"
            self.run.caveat("rng", why)
        self._state = None

    def begin_backward(self) -> None:
        # A dataset may well use them.
        if self._others and self._others[0] == self._batches.count and self._others[1] != _other_generators():
            why = "the step draws from Python's or NumPy's generator, which the reference cannot be given"
            self.run.caveat("rng", why)
        self._others = None

    def _generator(self) -> Tensor:
        return generator_state(self.run.session.parameters[0].tensor.device)

    def _on_draw(self, draw: Draw, _: torch.device) -> None:
        if _is_recomputing():
            return
        if self._state is not None:
            self._batches.forward.draws.append(draw)
            self._state = self._generator()
            return
        site = call_site()
        self._sites[site] += 1
        if self.run.index + STEPS_AHEAD >= self.run.start:
            self._batches.inputs.draws[site, self._sites[site] - 1] = draw


class RestoreRng(Pin):
    def __init__(self, batches: RestoreBatches) -> None:
        super().__init__(batches.run)
        self._batches = batches
        self._recorder = RngRecorder(self._on_draw)
        self._sites: Counter[Site] = Counter()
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
        if _is_recomputing():
            repeat = self._repeats.get(key, lambda: None)
        elif self._drawn is not None:
            repeat = partial(stitching.by_rows, draw, device, matches, self._drawn) if matches else lambda: None
            self._repeats[key], self._drawn = repeat, self._drawn + 1
        else:
            repeat = self._repeats[key] = self._outside_the_model(draw, device)
        try:
            values = repeat()
        except RuntimeError:  # as for the state of another kind of device
            values = None
        run = self.run
        if values is not None:
            run.restored("rng")
        elif run.is_recorded and run.session.step is not None and not run.session.is_updated:
            path, line = call_site()
            run.caveat("rng", f"the random numbers drawn at {Path(path).name}:{line} have no counterpart in the job")
        return values

    def _outside_the_model(self, draw: Draw, device: torch.device) -> Callable[[], Tensor | None]:
        site, batches = call_site(), self._batches
        self._sites[site] += 1
        theirs = batches.saved(lambda saved: saved.draws, site, self._sites[site] - 1)
        if theirs is None:
            return lambda: None
        # A loop that makes its own batch, or names its size, asks for one rank's rows.
        sizes = {forward.rows for forwards in batches.first_rank.forwards.values() for forward in forwards}
        alone = len(theirs) > 1 and bool(draw.shape) and draw.shape[0] in sizes and theirs[0].shape == draw.shape
        differ = not all(each.state.equal(theirs[0].state) for each in theirs)
        widen = alone and self._recorder.in_factory and (differ or batches.joined) and not is_distributed()
        batches.joined |= widen
        return partial(stitching.by_ranks, draw, device, theirs, widen)


def _is_recomputing() -> bool:
    """A checkpoint then repeats an earlier draw."""
    return torch._C._current_graph_task_id() != -1


def _other_generators() -> bytes:
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps((random.getstate(), numpy and numpy.get_state()))
