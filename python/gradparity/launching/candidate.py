"""The run that is checked. If a reference will follow, it keeps the weights, samples and draws for that."""

import pickle
import random
import sys
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..model.modules import batch_norms
from ..recording.guide import Call, Plan
from .draws import Draw, Draws, call_site, generator_state
from .feed import Feed, Forward, Site
from .job import Job
from .loaders import Loaders, Source
from .rows import with_rows
from .run import Run
from .weights import WeightsOut, optimizer_state, saved_buffers

_AHEAD = 3  # steps by which a loop may fetch and draw before it uses them


class Candidate(Run):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.loaders = Loaders(self._on_batch if job.feeds else None, packs=True)
        self._draws = Draws(self._on_draw) if job.feeds else None
        self._feed = Feed()
        self._sites: Counter[Site] = Counter()
        self._forward: Forward | None = None
        self._weights: WeightsOut | None = None
        self._other_state: bytes | None = None  # of the generators that are not PyTorch's
        self._last_state: Tensor | None = None  # of PyTorch's, after all that was seen

    def begin_step(self, index: int) -> None:
        super().begin_step(index)
        session = self.session
        self._feed.batch_norms = batch_norms(session.modules) if session.mesh.size("data", "pipeline") > 1 else []
        for name in self._feed.batch_norms[:1]:
            self.note(f"{name} normalises over each rank's own rows, which is taken to be meant")
        self._publish_weights()
        # Each step then starts from the same weights, unless they are too large to keep more than once.
        if self.job.feeds and self.is_recorded and (index == self.job.start or not session.options.sketch):
            self._weights = WeightsOut(self.job.feed, index, session)
            self._weights.add((f"param/{parameter.name}", parameter.value()) for parameter in session.parameters)
            self._weights.add(saved_buffers(session))

    def begin_forward(self, call: Call) -> Plan:
        if self.job.feeds:
            # Not every stage sees the tokens, and not every rank all of a row.
            self._feed.folds = self.session.mesh.size("pipeline", "context") > 1
            inputs = with_rows(call.inputs) if call.stage == 0 else {}
            self._forward = Forward(inputs, stage=call.stage, number=call.number, length=call.length, cut=call.cut)
            self._feed.forwards.setdefault(self.index, []).append(self._forward)
            self._other_state, self._last_state = _other_generators(), generator_state(self._device())
        return Plan(folds=self._feed.folds)

    def end_forward(self) -> None:
        if self._forward and self.session.step:
            self._forward.choices = self.session.step.routers.choices
        if (
            self._forward
            and self._last_state is not None
            and not self._last_state.equal(generator_state(self._device()))
        ):
            self.doubt("a kernel of the model draws random numbers of its own, which the reference cannot be given")
        self._forward = None

    def begin_backward(self) -> None:
        if self._other_state not in (None, _other_generators()):
            self.doubt("the step draws from Python's or NumPy's generator, which the reference cannot be given")
        self._other_state = None

    def before_update(self, optimizer: Optimizer) -> None:
        if self._weights and self.index == self.job.start > 0:
            self._weights.add(optimizer_state(self.session, optimizer))

    def leave(self) -> None:
        if self.job.feeds:
            mesh = self.session.mesh
            self._publish_weights()
            self._feed.data_place = tuple(mesh.places()[axis][1] for axis in mesh.names("data"))
            self._feed.place = (mesh.index("context"), mesh.index("tensor"))
            self._feed.doubts = self.doubts
            self._feed.write(self.job.feed, mesh.rank)

    def _device(self) -> torch.device:
        return self.session.parameters[0].tensor.device

    def _publish_weights(self) -> None:
        if self._weights:
            self._weights.publish()
        self._weights = None

    def _on_batch(self, source: Source, number: int, samples: bytes | None, _: Any) -> None:
        self._other_state = None  # a dataset may well use them
        if self.index + _AHEAD >= self.job.start:
            self._feed.batches[source, number] = samples

    def _on_draw(self, draw: Draw, device: torch.device) -> None:
        if torch._C._current_graph_task_id() != -1:
            return  # a recomputation, which is to repeat an earlier draw
        if self._forward is not None:
            self._forward.draws.append(draw)
            self._last_state = generator_state(self._device())
            return
        site = call_site()
        self._sites[site] += 1
        if self.index + _AHEAD >= self.job.start:
            self._feed.draws[site, self._sites[site] - 1] = draw


def _other_generators() -> bytes:
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps((random.getstate(), numpy and numpy.get_state()))
