"""Computes each of the job's microbatches by itself, inside the script's own step.

The script's microbatch takes the data of the first of a group. As its backward pass returns, the others follow: the
model is called with their arguments, and gets their loss's gradients. All run at the job's own scale, for the sake of
its bits, and are then weighed as one device would weigh them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..model.masters import MasteredParameter
from ..pins.batches import RestoreBatches
from ..pins.generators import Generators
from ..pins.microbatches import ModelCall, are_same, checksum_of, kinds_of
from ..pins.outputs import Sample, differentiable
from ..pins.sums import JobSums
from ..recording.audit import Audit
from ..recording.found_loss import Root
from ..recording.lines import user_line
from ..recording.loss_terms import main_terms, reductions_of
from ..recording.step import Step
from .buffers import LoopChanges, SharedBuffers
from .groups import Piece, grouped, pieces_of
from .noise import Noise
from .own_microbatch import OwnMicrobatch
from .passes import Forward, NotRepeatableError
from .repeater import Repeat, Repeater, another_pass
from .sums_audit import audit_sums
from .weighing import Counts, Way, Weighing, are_close, has, rounded, weigh

_ANOTHER_LOSS = 0.25  # the distance of two gradients of the outputs that no rounding of those outputs explains
_OTHER_LOSS = "from the same outputs, one process computes another loss than the job"
_UNKNOWN_DIVISOR = "it is not known what the loss is divided by"
_LOSS_ROUNDINGS = 8


@dataclass
class Outcome:
    """Of one step."""

    microbatches: list[dict[str, Any]] = field(default_factory=list)  # as the header lists them
    same_bits: bool = True  # or the job's would be, were it right
    lacks_loss_inputs: bool = False  # beside the job's own arguments, the script's loss read other data
    is_sum: bool = False
    size: float | None = None  # by which the loss is divided, if that may be a constant
    guessed: float | None = None  # a divisor that is taken to grow with the rows, though nothing shows that it does
    noise: Noise = field(default_factory=Noise)


class StepReplay:
    """Of one step. Any method may raise NotRepeatableError."""

    def __init__(self, batches: RestoreBatches, folder: Path, repeater: Repeater, job_factor: float) -> None:
        self._batches, self._repeater, self._job_factor = batches, repeater, job_factor
        self.pieces = pieces_of(batches.ranks, folder, batches.run.index)
        self.groups = grouped(self.pieces, batches.per_pass, len(batches.ranks))
        self.outcome = Outcome()
        self.has_other_kernels = False
        self.loop_changes = LoopChanges(batches.run.session.modules)
        self._sums = JobSums(folder, batches.run.session.modules)
        self._roots: list[Root] = []  # one for each group so far
        self._late = 1.0  # the factor that the gradients get once they are complete
        self._weights: list[float] = []  # of the group under way, without that
        self._factor = 1.0  # that brings the script's loss to the job's scale
        self._own_loss = 0.0
        self._rescales = False  # the loss that the model returns, in place of taking the job's gradient for it
        self._repeats_itself: bool | None = None  # a pass, which it does not where a GPU adds with atomics
        self._buffers: SharedBuffers | None = None
        self._own_counts: Counts = {}  # of the script's own data in this step
        self._presumed: set[tuple[Way, float] | None] = set()

    @property
    def leader(self) -> Piece | None:
        return self.groups[len(self._roots)][0] if len(self._roots) < len(self.groups) else None

    def begin_group(self, step: Step) -> None:
        assert self.leader is not None
        self._buffers = SharedBuffers(step.modules)
        self._take_sums_of(self.leader)

    def root_for(self, step: Step, own: OwnMicrobatch, root: Tensor) -> Tensor:
        """What to differentiate in place of the script's loss."""
        assert step.found_loss is not None and self.leader is not None
        described, theirs = step.found_loss.describe(root, step.loss_scale), self.leader.saved
        shares = [described.terms.share, *(piece.saved.root.terms.share for piece in self.pieces)]
        if len(own.forwards) != len(theirs.calls) or not all(0 < share < math.inf for share in shares):
            raise NotRepeatableError("a microbatch has no terms, or the script calls its model less often than the job")
        self._expect_accumulation(described)
        group = self.groups[len(self._roots)]
        if len(group) > 1 and described.terms.kind != theirs.root.terms.kind:
            raise NotRepeatableError("the job reduces its loss otherwise than one process does")
        members = [[piece.member for piece in each] for each in self.groups]
        known = (len(self.groups), 1 / step.loss_scale)
        terms = own.with_own_counts(described.terms)
        weighing = weigh(terms, own.counts, members[len(self._roots)], members, known)
        self._check_presumed(own, weighing)
        self._take_weights(step, group, weighing)
        self._audit_accumulation(described)
        if weighing.multiple and len(group) > 1 and not own.divides_by_size(weighing.multiple):
            self.outcome.guessed = weighing.multiple
        self._factor = rounded(theirs.root.terms.share / described.terms.share)
        self._own_loss = float(described.value) * self._factor * step.loss_scale / theirs.loss_scale
        if self._align_further_terms(own, root, weighing, known):
            self._own_loss = float(theirs.root.value)  # its gradient still has to be the job's
        own.scale_by(self._weights[0], 0 if _is_power_of_two(self._factor) else 2 * torch.finfo(root.dtype).eps)
        return root if self._factor == 1 else root * self._factor

    def end_group(self, step: Step, own: OwnMicrobatch) -> None:
        """The script's own backward pass has returned."""
        assert self._buffers is not None
        group, generators = self.groups[len(self._roots)], Generators.take()
        self._check_loss(own, group)
        self.outcome.lacks_loss_inputs |= own.had_unrelated_loss_inputs and not own.had_other_arguments
        if own.distance:
            repeat = partial(own.repeat, self._factor * self._weights[0], self._repeater.backward)
        else:
            repeat = partial(self._forward, own.forwards, group[0], self._weights[0])
        self._audit_sums(step, own.forwards, group[0])
        self._account(step, group[0], self._weights[0], own.has_same_outputs and not own.distance, repeat)
        for piece, weight in zip(group[1:], self._weights[1:], strict=True):
            self._buffers.next_rank()
            self._add(step, own, piece, weight)
        if self._buffers.join() and self._batches.first_rank.model_reads_other_rows:
            raise NotRepeatableError("the model changes its buffers, and calls a collective over the data ranks")
        generators.restore()
        self._sums.stop()
        self._end_group(step, group)

    def _take_sums_of(self, piece: Piece) -> None:
        self._sums.take_those_of(piece.step, (saved.rank for saved in piece.ranks), piece.number)

    def _align_further_terms(self, own: OwnMicrobatch, root: Tensor, main: Weighing, known: tuple[float, ...]) -> bool:
        """A count of all ranks' tokens changes the share of the terms that it divides, and not that of the others.

        Those get the job's share too, if one device weighs them as it does the main ones. Returns whether any did.
        """
        nodes: dict[int, Any] = {}
        reductions, number = reductions_of(root, nodes), len(self._roots)
        kinds = [[terms.kind for terms in piece.saved.root.reductions] for piece in self.pieces]
        if own.differentiates_one_number or self._batches.first_rank.is_cut or len(nodes) != len(reductions):
            return False
        if len(reductions) == 1 or any(each != [terms.kind for terms in reductions] for each in kinds):
            return False
        aligned = False
        for place, terms in enumerate(reductions):
            members = [
                [replace(piece.member, terms=piece.saved.root.reductions[place]) for piece in each]
                for each in self.groups
            ]
            factor = members[number][0].terms.share / terms.share / self._factor
            if not are_close(factor, 1):
                weights = weigh(terms, own.counts, members[number], members, known).weights
                if not all(map(are_close, weights, main.weights)):
                    raise NotRepeatableError("the job weighs the parts of its loss otherwise than one device would")
                nodes[terms.node].register_prehook(partial(_multiplied, factor))
                aligned = True
        return aligned

    def _expect_accumulation(self, own: Root) -> None:
        """A loss that is divided by the microbatches of all ranks shows at once that the script takes them in turn."""
        batches, first = self._batches, self.pieces[0].saved.root.terms
        is_open = not self._roots and batches.run.index == batches.run.start and batches.per_pass > 1
        if is_open and not batches.is_settled and has(own.terms.divisors, len(self.pieces)):
            by_its_own = len(self.groups) == 1 or has(first.divisors, len(self.groups))
            if by_its_own and are_close(first.share / own.terms.share, len(batches.ranks)):
                batches.per_pass, batches.joins_from = 1, math.inf
                self.groups = grouped(self.pieces, 1, len(batches.ranks))

    def _audit_accumulation(self, own: Root) -> None:
        """Both runs add their microbatches' means up, and neither divides afterwards."""
        is_plain_mean = own.terms.kind == "mean" and are_close(own.terms.share * own.terms.mean_of, 1)
        count, run = len(self.groups), self._batches.run
        if count > 1 and is_plain_mean and are_close(self._job_factor * len(self._batches.ranks), 1):
            text = f"the means of {count} microbatches are accumulated with no division, in one process too"
            audit = Audit("loss", text, at=user_line(), help=f"the gradients are {count} times those of one batch")
            run.audits += [] if audit in run.audits else [audit]

    def _check_presumed(self, own: OwnMicrobatch, weighing: Weighing) -> None:
        self._own_counts |= {way: self._own_counts.get(way, 0) + count for way, count in own.counts.items()}
        self._presumed.add(weighing.presumed)
        for way, count in filter(None, self._presumed) if len(self._roots) + 1 == len(self.groups) else ():
            if len(self._presumed) > 1 or not are_close(self._own_counts.get(way, 0), count):
                raise NotRepeatableError(_UNKNOWN_DIVISOR)

    def _take_weights(self, step: Step, group: list[Piece], weighing: Weighing) -> None:
        outcome, weights = self.outcome, [rounded(weight) for weight in weighing.weights]
        for place, (piece, weight) in enumerate(zip(group, weights, strict=True)):
            entry = {"data_rank": piece.data_rank, "microbatch": piece.number}
            entry |= {"terms": int(weighing.terms[place])} if weighing.terms else {}
            outcome.microbatches.append(entry | {"weight": weight * piece.saved.loss_scale / step.loss_scale})
        found = [entry["weight"] for entry in outcome.microbatches]
        # A loop may divide its gradients by the microbatches afterwards.
        agrees = any(_are_all(found, self._job_factor * times) for times in (1, len(self.groups)))
        if not weighing.is_certain and not agrees:
            raise NotRepeatableError(_UNKNOWN_DIVISOR)
        # Any other factor that varies may be data, such as a reward, which one device would give the same rows.
        by_terms = [weight / count for weight, count in zip(weights, weighing.terms, strict=False) if count]
        if not _are_all(found, found[0]) and not (len(by_terms) > 1 and _are_all(by_terms, by_terms[0])):
            raise NotRepeatableError("the loss has a factor that differs between microbatches")
        outcome.is_sum |= weighing.is_sum and len(group) > 1
        outcome.size = outcome.size or weighing.size
        outcome.same_bits &= _are_all(found, found[0])
        # A power of two changes no rounding, unless values underflow.
        is_free = _is_power_of_two(weights[0]) and step.precision.compute() != "fp16"
        if not self._roots and not is_free and _holds_its_gradients(step):
            self._late = weights[0]
            self._multiply_gradients(step, 1 / self._late)  # those that an earlier step has left
        self._weights = [1 if are_close(weight, self._late) else weight / self._late for weight in weights]

    def _check_loss(self, own: OwnMicrobatch, group: list[Piece]) -> None:
        """The other ranks' losses are taken on trust, so this one must be the job's. A joined batch tells if not."""
        theirs = group[0].saved.root
        if len(self._batches.ranks) == 1 and not (own.had_other_arguments or own.had_other_loss_inputs):
            return  # the judge compares it as it is
        if own.loss_input_factor != 1:
            raise NotRepeatableError(
                f"a tensor that the job's loss reads is {own.loss_input_factor:g} times the script's own"
            )
        if not own.has_same_rows or (not own.has_same_outputs and self._batches.first_rank.is_cut):
            self._check_own_rows()
            if own.distance > _ANOTHER_LOSS and len(group) > 1:
                raise NotRepeatableError("the gradients of the model's outputs are far from the job's")
            return
        # The model's own loss may have another divisor than in the job, which its shares have shown.
        self._rescales = bool(own.distance) and own.differentiates_one_number
        if not self._rescales and (own.distance or not own.has_same_outputs):
            raise NotRepeatableError(_OTHER_LOSS)
        _check_value(self._own_loss, theirs)

    def _check_own_rows(self) -> None:
        if self._batches.first_rank.model_reads_other_rows:
            raise NotRepeatableError("the model reads other ranks' rows")

    def _add(self, step: Step, own: OwnMicrobatch, piece: Piece, weight: float) -> None:
        calls = piece.saved.calls
        templates = [own.forwards[min(number, len(own.forwards) - 1)] for number in range(len(calls))]
        forwards = [template.with_data_of(call) for template, call in zip(templates, calls, strict=True)]
        samples: list[bool] = []
        self._take_sums_of(piece)
        with another_pass(step):
            self._forward(forwards, piece, weight, samples)()
        if own.has_same_outputs and not all(samples) and not self._batches.first_rank.is_cut:
            self._check_own_rows()
            leader = self.groups[len(self._roots)][0].saved.calls[0]
            with self._repeater.unseen(step):
                if leader.sample != Sample.of(own.forwards[0].with_data_of(leader).again()):
                    raise NotRepeatableError("the model gives another output when the same call is made again")
        self._audit_sums(step, forwards, piece)
        self._account(step, piece, weight, all(samples), partial(self._forward, forwards, piece, weight))

    def _audit_sums(self, step: Step, forwards: list[Forward], piece: Piece) -> None:
        def distance() -> float:
            with self._repeater.unseen(step), another_pass(step):
                outputs = self._outputs(forwards, piece)
                return math.hypot(*(call.sample.distance(Sample.of(output)) for call, output in outputs))

        run = self._batches.run
        if all(audit.code != "sums" for audit in run.audits):
            run.audits += filter(None, [audit_sums(step, self._sums, distance, run.index)])

    def _outputs(self, forwards: list[Forward], piece: Piece) -> Iterator[tuple[ModelCall, Any]]:
        for number, (forward, call) in enumerate(zip(forwards, piece.saved.calls, strict=True)):
            self._batches.replayed = piece.forwards(number)
            yield call, forward.again()

    def _forward(
        self, forwards: list[Forward], piece: Piece, weight: float, samples: list[bool] | None = None
    ) -> Callable[[], None]:
        """Returns what makes the backward pass. `samples` receives whether each output was the job's."""
        outputs, gradients = [], []
        for call, output in self._outputs(forwards, piece):
            if samples is not None:
                samples.append(call.sample == Sample.of(output))
            for tensor, saved in zip(differentiable(output), call.gradients, strict=bool(call.gradients)):
                if saved is not None and (type(tensor), tensor.shape) != (Tensor, saved.values.shape):
                    raise NotRepeatableError("the job's ranks each have a part of the model's output")
                if saved is not None:
                    outputs.append(tensor)
                    theirs = self._at_their_scale(tensor, piece) if self._rescales else saved.made_on(tensor.device)
                    gradients.append(theirs.to(tensor.dtype).mul_(weight))
        return partial(self._repeater.backward, outputs, gradients)

    @staticmethod
    def _at_their_scale(loss: Tensor, piece: Piece) -> Tensor:
        """The gradient for a loss of the model's that gives its terms the job's share."""
        factor = piece.saved.root.terms.share / main_terms(reductions_of(loss), None).share
        _check_value(float(loss.detach()) * factor / piece.saved.loss_scale, piece.saved.root)
        return torch.full_like(loss, factor)

    def _account(self, step: Step, piece: Piece, weight: float, is_alike: bool, repeat: Repeat) -> None:
        """Tells whether a pass has the job's bits, or should have; and if neither, measures its noise.

        `is_alike` says that its outputs and their gradients were the job's.
        """
        outcome, own, first = self.outcome, step.contributions.latest, self._batches.first_rank
        if are_same(checksum_of(own) / weight, piece.saved.checksum):
            return outcome.noise.add(own)
        is_exact = is_alike and _is_power_of_two(weight) and not first.is_cut and first.kinds == kinds_of(step.modules)
        is_exact &= not self.has_other_kernels
        if is_exact and self._repeats_itself is None:
            again = self._repeater.gradients_of(step, repeat)
            self._repeats_itself = again is not None and are_same(checksum_of(own), checksum_of(again))
        if is_exact and self._repeats_itself:
            return outcome.noise.add(own)
        outcome.same_bits = False
        with self._sums.repeated(is_alike) as is_exact_here:
            outcome.noise.measure(step, self._repeater, own, repeat, is_exact_here)

    def _end_group(self, step: Step, group: list[Piece]) -> None:
        assert step.found_loss is not None
        values = [self._own_loss, *(float(piece.saved.root.value) for piece in group[1:])]
        weights = [w * piece.saved.loss_scale / step.loss_scale for w, piece in zip(self._weights, group, strict=True)]
        value = sum(weight * each for weight, each in zip(weights, values, strict=True))
        size = sum(weight * piece.saved.root.size for weight, piece in zip(weights, group, strict=True))
        self._roots.append(Root(torch.tensor(value, dtype=group[0].saved.root.value.dtype, device="cpu"), size))
        if self.leader is None:
            self._multiply_gradients(step, self._late)
            targets = [[piece.tokens for piece in each] for each in self.groups]
            terms = [sum(filter(None, each)) for each in targets] if all(None not in each for each in targets) else []
            step.found_loss.put_together(self._roots, terms)
            step.losses.backward = [float(root.value) for root in self._roots]

    def _multiply_gradients(self, step: Step, factor: float) -> None:
        with self._batches.run.session.gradients_unwatched():
            for parameter in step.parameters if factor != 1 else ():
                if (gradient := parameter.raw_gradient()) is not None:
                    gradient.detach().mul_(factor)


def _multiplied(factor: float, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else gradient * factor for gradient in gradients)


def _check_value(own: float, theirs: Root) -> None:
    value = float(theirs.value)
    if abs(own - value) > _LOSS_ROUNDINGS * torch.finfo(theirs.value.dtype).eps * max(abs(value), theirs.size):
        raise NotRepeatableError(_OTHER_LOSS)


def _are_all(values: list[float], wanted: float) -> bool:
    return all(are_close(value, wanted) for value in values)


def _is_power_of_two(value: float) -> bool:
    return math.frexp(value)[0] == 0.5


def _holds_its_gradients(step: Step) -> bool:
    """An engine moves them into buffers of its own."""
    return not any(isinstance(p, MasteredParameter) or hasattr(p.tensor, "main_grad") for p in step.parameters)
