"""The recording of a reference: restores the job's pins, and chooses which steps take one joined batch."""

import math
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from ..audits.copies import AuditCopies
from ..audits.draws import AuditDraws
from ..audits.inputs import AuditInputs
from ..audits.samples import AuditSamples
from ..audits.schedule import AuditSchedule, AuditSettings
from ..errors import InputError, brief
from ..model import peers
from ..model.sharded import ShardedModel
from ..pins.batch_norm import RestoreBatchNorms
from ..pins.batches import RestoreBatches
from ..pins.companions import RestoreCompanions
from ..pins.gradients import RestoreGradients
from ..pins.optimizer import RestoreOptimizer
from ..pins.rng import RestoreRng
from ..pins.routing import RestoreRouting
from ..pins.saved_inputs import by_data_rank, read_saved_inputs
from ..pins.setup import DescribeSetup
from ..pins.weights import RestoreWeights
from ..recording.events import Events
from ..recording.step import Step
from ..single_device.stepper import Stepper
from .by_hand import wrapper_prefix
from .job import Job
from .names import shapes_in
from .replay_run import ReplayRun

_UNJOINED = "no step took the ranks' rows as one batch, so a loss or a layer that depends on the split is unchecked: "
_ONE = "that takes a second step"


class ReferenceRun(ReplayRun):
    """It takes the job's microbatches one by one, and in the last of several steps as one batch.

    That step alone shows a loss or a model that depends on how the batch was split. Where it cannot be had, the
    reference goes on without it. Where no microbatch can be computed by itself, every step is joined.
    """

    def __init__(self, job: Job, candidate: Path) -> None:
        super().__init__(job, candidate)
        self._last, folder, plan = job.start + (job.steps or 1) - 1, job.pins, job.plan
        self.header |= {} if "weights" in job.own else {"copied": ["param"]}
        self._joins_because = ""
        self._regroups = plan.regroups or not peers.is_alone() or job.names is not None
        ranks, regrouping = by_data_rank(read_saved_inputs(folder)), self.regrouping if self._regroups else None
        in_turn = None if regrouping else lambda: self.take_per_pass(1)
        self.batches = batches = RestoreBatches(self, ranks, in_turn, regrouping, self.gives_samples)
        self.loaders = batches.loaders
        batches.restore_first_generators()
        setup = DescribeSetup(self) if job.other_command else None
        self._stepper = Stepper(batches, folder, self, job.factor, setup)
        self._companions = companions = RestoreCompanions(self, folder / "companions", self.finder.called_early)
        whole = None if self.wants_sketches() else candidate
        self._shards = _cut_weights(self.theirs) if self.theirs[0].get("inferred_layout") else set()
        weights = RestoreWeights(self, folder / "weights", whole, self.weights.compare)
        self.pins = [*filter(None, [setup]), batches, self._stepper]
        self.pins += self.unless_own(
            weights=[weights, companions, AuditCopies(companions, batches), self.weights],
            batches=[AuditSamples(batches), AuditInputs(batches)],
            settings=[AuditSchedule(batches), AuditSettings(self, candidate)],
            optimizer=[RestoreOptimizer(self, folder / "optimizer")],
            routing=[RestoreRouting.of_batches(batches)],
        )
        self.pins += [] if "rng" in job.own else [AuditDraws(batches), RestoreRng(batches)]
        self.pins += [RestoreGradients(self, whole or folder / "gradients"), RestoreBatchNorms(batches)]
        torch.set_num_threads(batches.first_rank.threads)
        self._choose_steps()

    def caveat(self, pin: str, why: str) -> None:
        super().caveat(
            pin,
            f"{self._joins_because}, so it had to join the ranks' batches; but {why}" if self._joins_because else why,
        )

    def join_batches(self, why: str) -> NoReturn:
        self.job.again(joins_because=why)

    def regroup(self, why: str) -> NoReturn:
        self.job.again(joins_because=why, regroups=self.job.other_command)

    def take_per_pass(self, microbatches: int) -> NoReturn:
        self.job.again(per_pass=microbatches)

    def model_of(self, root: nn.Module) -> ShardedModel:
        model = super().model_of(root)
        if self.job.one_process and model.mesh.world_size > 1:
            raise InputError(
                f"the command still starts {model.mesh.world_size} ranks, by a launcher that cannot be told otherwise"
            )
        if model.mesh.world_size > 1 and not self._regroups:
            self.job.again(regroups=True)
        prefix = wrapper_prefix(set(shapes_in(self.theirs)), [parameter.name for parameter in model.parameters])
        for label in reversed(prefix.split(".")[:-1]):
            root, inner = nn.Module(), root
            root.add_module(label, inner)
        model = model if root is model.root else super().model_of(root)
        model = self.paired_with(self.theirs, model, is_job=False) if self.job.other_command else model
        if not self.pairing.is_trivial and not self._regroups:
            self.job.again(regroups=True)  # its model may take other arguments than the job's
        return model

    def wants_sketches(self, model: ShardedModel | None = None) -> bool:
        return self.batches.first_rank.is_sketched

    def attach(self, events: Events) -> None:
        self._stepper.attach(events)

    def status(self) -> dict[str, Any]:
        """What to do if the process dies, as when the system has no more memory for it."""
        if self._is_last_joined():
            return {"instead": asdict(replace(self.job.plan, unjoined_because="the process died of it"))}
        why = "the script failed on the data of one rank"
        return (
            super().status()
            if self.batches.is_joining
            else {"instead": asdict(replace(self.job.plan, joins_because=why))}
        )

    def begin_step(self) -> None:
        super().begin_step()
        if self._shards and self.index == 0:
            self.restored("layout", self._shards.isdisjoint(self.weights.differing))
        if self._is_last_joined() and any(outcome.lacks_loss_inputs for outcome in self._stepper.outcomes[-1:]):
            self._go_on_without("one process gives the loss other data than the job does, for the same rows")
        if self.batches.joins_from == 0 and self._companions.differed_early:
            self.caveat("weights", "a module that it does not train had run before it could be given the job's weights")
        self._check_joined()

    def end_forward(self, step: Step) -> None:
        self._check_joined()

    def after_update(self) -> None:
        self._check_joined()
        super().after_update()

    def abandon(self, error: BaseException) -> None:
        has_begun = hasattr(self, "session") and self.index + self.session.life.updated == self.batches.joins_from > 0
        if has_begun and not self.is_over:
            too_large = isinstance(error, (torch.OutOfMemoryError, MemoryError))
            self._go_on_without("it does not fit in memory" if too_large else f"it raised {brief(error)}")
        super().abandon(error)

    def _choose_steps(self) -> None:
        batches, plan = self.batches, self.job.plan
        batches.per_pass, batches.is_settled = plan.per_pass or batches.per_pass, plan.per_pass is not None
        first = batches.first_rank.companions
        apart = (key for each in batches.leaders for key, own in each.companions.items() if first.get(key, own) != own)
        obstacles = chain(
            (why for saved in batches.everyone for why in saved.obstacles.values()),
            (f"the ranks' copies of {name} differ in step {step}" for name, step in apart),
        )
        if self._regroups or {"batches", "rng"} & set(self.own):
            batches.joins_from = 0
        elif why := plan.joins_because or next(obstacles, ""):
            batches.joins_from = 0
            if len(batches.ranks) > 1:
                self._joins_because = why
                self.note([f"the ranks' microbatches are joined, and not computed one by one, since {why}"])
        elif batches.per_pass == 1:
            batches.joins_from = math.inf
        elif (
            why := plan.unjoined_because
            or next(iter(batches.job_caveats), "")
            or ("" if self._last > self.start else _ONE)
        ):
            batches.joins_from = math.inf
            self.note([_UNJOINED + why])
        else:
            batches.joins_from = self._last

    def _is_last_joined(self) -> bool:
        return self.index == self.batches.joins_from > 0

    def _check_joined(self) -> None:
        if self._is_last_joined() and self.caveats:
            self._go_on_without(next(iter(self.caveats)))

    def _go_on_without(self, why: str) -> NoReturn:
        """The joined step. One that the job recorded for its own sake has to be compared all the same."""
        self._stepper.expect_no_guess()
        if self.batches.first_rank.spare_step != self._last:
            self.job.again(unjoined_because=why)
        if self.index == self._last:
            self.session.drop_step()
        self.caveats.clear()
        self.publish()
        self.cut_back(self._last - 1, _UNJOINED + why)
        self.job.stop("done")


def _cut_weights(headers: list[dict[str, Any]]) -> set[str]:
    entries = (entry for header in headers for entry in header["tensors"])
    return {entry["key"] for entry in entries if entry["key"].startswith("param/") and "offset" in entry}
