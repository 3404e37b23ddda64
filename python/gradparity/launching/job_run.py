"""The recording of the job itself: chooses its steps and their form, and saves the pins if a reference will follow."""

import math
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from ..audits.copies import WatchCopies
from ..audits.schedule import WatchSchedule
from ..model import peers
from ..model.mesh import Mesh
from ..model.modules import batch_norms
from ..model.sharded import ShardedModel
from ..pins.batch_norm import SaveBatchNorms
from ..pins.batches import SaveBatches
from ..pins.companions import SaveCompanions
from ..pins.gradients import SaveGradients
from ..pins.microbatches import SaveMicrobatches
from ..pins.optimizer import SaveOptimizer
from ..pins.rng import SaveRng
from ..pins.routing import SaveRouting
from ..pins.settings import RaiseRate
from ..pins.setup import DescribeSetup
from ..pins.small_weights import EnlargeWeights
from ..pins.sums import SaveSums
from ..pins.weights import SaveWeights
from ..recording.calls import Invocation
from ..recording.step import Step
from . import ranks
from .dummy_passes import Witness
from .job import Job
from .one_device import device_of
from .run import LEAST_STEPS, Run

MOST_STEPS = 10
MOST_WHOLE_BYTES = 1 << 30


class JobRun(Run):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.header |= {"inferred_layout": True} if job.layout and job.layout["splits"] else {}
        self._batches: SaveBatches | None = None
        self._stepped: set[int] = set()  # the optimizers that took a recorded step
        self._moved = False
        self._is_zero: dict[str, bool] = {}  # by name: all that the backward passes have given it so far
        self._shown_by: int | None = None  # the step by which all gradients and optimizers had shown themselves
        self._most_steps = math.inf  # for whose weights the disk has room
        self._witness = Witness([])
        self._setup = DescribeSetup(self) if job.other_command else None
        self.pins += filter(None, [self._setup])
        if job.saves_pins:
            self._save_pins(job.pins)

    def _save_pins(self, folder: Path) -> None:
        self._batches = batches = SaveBatches(self, lambda inputs: inputs.write(folder))
        self.loaders = batches.loaders
        companions = SaveCompanions(self, folder / "companions", self.finder.called_early, batches.inputs)
        self.pins += [batches, SaveMicrobatches(batches, folder)]
        self.pins += self.unless_own(
            weights=[EnlargeWeights(self), SaveWeights(self, folder / "weights"), companions, SaveSums(self, folder)],
            settings=[WatchSchedule(self, batches.inputs.schedule), RaiseRate(self)],
        )
        self.pins += [SaveOptimizer(self, folder / "optimizer"), SaveGradients(self, folder / "gradients")]
        self.pins += [SaveRng(batches), SaveRouting(batches), SaveBatchNorms(batches)]
        self.pins += [WatchCopies(companions, batches.inputs)]

    def wants_sketches(self, model: ShardedModel) -> bool:
        size, room = _sizes(model, shutil.disk_usage(self.job.work).free)
        whole = size.whole * (self.job.steps or LEAST_STEPS + self._spare_steps(model.mesh))
        if not self.job.sketch and whole > MOST_WHOLE_BYTES:
            self.note([f"the capture has sketches, since whole tensors would have taken about {whole / 2**30:.1f} GiB"])
        if self.job.saves_pins:
            self._most_steps = max(1, room // 2 // max(size.pinned, 1))
        return self.job.sketch or whole > MOST_WHOLE_BYTES

    def status(self) -> dict[str, Any]:
        mesh = self.session.mesh
        unexplained = {} if all(axis.is_explained for axis in mesh.axes) else {"unexplained": True}
        is_first_on_node = mesh.rank == 0 or os.environ.get("LOCAL_RANK") == "0"
        return unexplained | (device_of(self.session.parameters[0].tensor) if is_first_on_node else {})

    def end_step(self, step: Step) -> dict[str, Any]:
        if step.mesh.size("data", "pipeline") > 1:
            names = batch_norms(step.modules)[:1]
            self.note(f"{name} normalises over each rank's own batch, which is taken as intended" for name in names)
        if self.job.one_gpu and step.mesh.world_size > 1:
            self.note(["--one-gpu gave every rank the LOCAL_RANK 0, so a script must go by RANK to share out its data"])
        return super().end_step(step)

    def end_backward(self) -> None:
        if self.index == 0:
            self._witness = Witness(self.session.parameters)

    def before_model(self, invocation: Invocation) -> None:
        """A pass whose gradients are thrown away before the first step is a dummy, as one that measures memory."""
        if self.index == 0 and self._witness.has_lost_its_gradient():
            peers.announce(self.session.destination.run, "dummy", 0)

    def after_update(self) -> None:
        session = self.session
        if self.index == 0 and peers.announced(session.destination.run, "dummy") is not None:
            # A loop that clears its gradients between microbatches does so in the next step too.
            self.note(["step 0 is left out, since it threw away the gradients of a pass"])
            session.drop_step()
            self.start = 1
            return session.start_with(self.start)
        # Under a tensor axis a forward pass has to follow, for the sake of the weights that began at zero.
        had_moved = self._moved or session.mesh.size("tensor") == 1
        self._moved |= session.step is not None and session.step.has_moved_weights()
        self._stepped.update(map(id, session.optimizer_steps.stepped if session.step else ()))
        count = self.index + 1 - self.start
        shown = count >= LEAST_STEPS and self._moved and self._stepped.issuperset(map(id, session.optimizers))
        shown &= not self._had_zero_gradients() and had_moved
        if self._shown_by is None and (shown or count >= MOST_STEPS):
            self._shown_by = self.index
        if count >= self._most_steps:
            self.note(["the disk of --out has no room for the weights of a further step"])
        if self.has_enough() or not self.job.steps:
            session.end_with(self.index if self.has_enough() else self.index + 1)
        super().after_update()

    def _had_zero_gradients(self) -> bool:
        """On any rank, up to the step before. All must decide alike, and only of that step can all have heard."""
        session = self.session
        for name, is_zero in session.step.contributions.are_zero().items() if session.step else ():
            self._is_zero[name] = is_zero and self._is_zero.get(name, True)
        if any(self._is_zero.values()):
            peers.announce(session.destination.run, f"zero/{self.index}", 0)
        return peers.announced(session.destination.run, f"zero/{self.index - 1}") is not None

    def has_enough(self) -> bool:
        count = self.index + 1 - self.start
        if self.job.steps or count >= self._most_steps:
            return count >= min(self.job.steps or math.inf, self._most_steps)
        return self._shown_by is not None and self.index >= self._shown_by + self._spare_steps(self.session.mesh)

    def ran_out_of_data(self) -> None:
        """The other ranks' later steps lack this one, and are dropped."""
        session = self.session
        if not session.is_updated:
            session.drop_step()
        last = self.index if session.life.updated else self.index - 1
        if last < self.start:
            self.job.stop("failed", text=f"rank {session.mesh.rank} ran out of data before step {self.start} was over")
        peers.announce(session.destination.run, "ran_out", last)
        self.publish()
        ranks.count_as_written(session.destination.run, session.mesh)
        self.all_have_written()
        self.job.tell("done", **self.status())

    def publish(self) -> None:
        if self._batches and self._setup:
            self._batches.inputs.graph = self._setup.graph
        if self._batches and self._shown_by is not None and self.index > self._shown_by and not self.job.steps:
            self._batches.inputs.spare_step = self.index
        super().publish()

    def all_have_written(self) -> None:
        if (last := peers.announced(self.session.destination.run, "ran_out")) is not None:
            self.cut_back(last, f"a rank ran out of data after step {last}, so no later step is checked")

    def _spare_steps(self, mesh: Mesh) -> int:
        """One more is compared as one joined batch, and lost if that cannot be done."""
        return self.job.saves_pins and mesh.size("data") > 1 and mesh.size("pipeline", "context") == 1


class _Sizes(NamedTuple):
    """In bytes, of one step on all ranks."""

    whole: int  # a capture's: six tensors for a trained weight, and two for another
    pinned: int  # a trained weight and its gradient


def _sizes(model: ShardedModel, free: int) -> tuple[_Sizes, int]:
    """And the free bytes. All ranks must choose alike, and stages differ, so one speaks for all."""
    layouts = [(parameter.value().layout, parameter.tensor.requires_grad) for parameter in model.parameters]
    stages = model.mesh.size("pipeline")
    copies = model.mesh.world_size if all(layout.is_whole for layout, _ in layouts) else stages
    whole = copies * sum(4 * math.prod(layout.shape) * (6 if trained else 2) for layout, trained in layouts)
    pinned = stages * sum(8 * math.prod(layout.shape) for layout, trained in layouts if trained)
    whole, pinned, free = ranks.as_on_the_earliest(model.mesh, [whole, pinned, free]) or (
        [whole, pinned, 1 << 62] if stages == 1 else [MOST_WHOLE_BYTES + 1, 0, 1 << 62]
    )
    return _Sizes(whole, pinned), free
