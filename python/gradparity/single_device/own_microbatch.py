"""One microbatch as the script itself computes it, on the data of one of the job's if it is given that."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from numbers import Real

import torch
from torch import Tensor, cosine_similarity

from ..model.tensors import local_of
from ..pins.arguments import Arguments
from ..pins.loss_watch import Key, LossWatch
from ..pins.microbatches import Microbatch
from ..pins.outputs import Gradients, Sample, differentiable, tensors_in, with_boundary
from ..recording.calls import Invocation
from ..recording.loss_terms import Terms
from ..recording.rows import leaves
from .passes import Forward, NotRepeatableError, Tape
from .weighing import Counts, are_close, counts_in, is_whole, rounded
from .wide_loss import WideLoss

_RELATED = 0.99  # the cosine of two tensors that were made from the same data
_ROUNDINGS = 64  # by which two gradients of the loss may differ in a wide type
_FLIPS = 1e-4  # and in a narrow one, relatively, where a factor's last bit turns a few roundings round


class OwnMicrobatch:
    """With `theirs` None the script keeps its data, and is only followed."""

    def __init__(
        self, theirs: Microbatch | None, device: torch.device, same_shapes: bool, wide: WideLoss | None = None
    ) -> None:
        """`same_shapes` says that the job's tensors may be shards, so that only those of this run's shape are taken."""
        self._theirs, self._device, self._same_shapes, self._wide = theirs, device, same_shapes, wide
        self._outputs: list[Tensor] = []  # that have a gradient, for `wide`
        self.forwards: list[Forward] = []
        self.tape = Tape(device)
        self.counts: Counts = {}  # of the script's data before the job's took its place
        self.had_other_arguments = self.had_other_loss_inputs = False  # than the job, before it was given those
        # Those that ranks normalise together are still the script's own, but for an offset and a factor.
        self.had_unrelated_loss_inputs = False
        self.loss_input_factor = 1.0  # by which one of the job's is a whole multiple or part of the script's own
        self.has_same_outputs = self.has_same_rows = True  # to the bit: all outputs, and those that are no scalars
        self.distance = 0.0  # of its outputs' gradients from the job's, relatively; 0 for one within rounding
        self._numbers: list[tuple[float, float]] = []  # among the arguments: the job's, and the script's own
        self._scale, self._roundoff = 1.0, 0.0
        self._loss = LossWatch(self._supply, self.tape.add_call)

    def before_model(self, invocation: Invocation) -> None:
        self._loss.close()
        forward, number = Forward.take(invocation, self._device), len(self.forwards)
        if self._theirs is not None:
            if number == len(self._theirs.calls):
                raise NotRepeatableError("the script calls its model more often in a microbatch than the job does")
            theirs, own = self._theirs.calls[number], Arguments.pack(invocation.args, invocation.kwargs).tensors
            self.counts |= counts_in({(number, place): copy.values for place, copy in enumerate(own)})
            pairs = zip(own, theirs.arguments.tensors, strict=False)
            self.had_other_arguments |= any(
                mine.values.numel() > 1 and not job.equals(mine.values) for mine, job in pairs
            )
            forward = forward.with_data_of(theirs)
            mine, job = _numbers_in(invocation), _numbers_in(forward.invocation)
            self._numbers += [(job[name], mine[name]) for name in job if name in mine]
            invocation.args, invocation.kwargs = forward.invocation.args, forward.invocation.kwargs
            forward.generators.restore()
        self.forwards.append(forward)

    def after_model(self, invocation: Invocation) -> None:
        if self._theirs is not None:
            number = len(self.forwards) - 1
            theirs, own = self._theirs.calls[number].sample, Sample.of(invocation.output)
            self.has_same_outputs &= own == theirs
            self.has_same_rows &= own.rows == theirs.rows
            invocation.output = with_boundary(invocation.output, partial(self._on_gradients, number))
        if self._wide:
            self._outputs += differentiable(invocation.output)
        self.tape.add_outputs(tensors_in(invocation.output))
        self._loss.open(tensors_in(invocation.output))

    @property
    def differentiates_one_number(self) -> bool:
        """Of the model's outputs, as where the model computes the loss."""
        saved = [copy for call in (self._theirs.calls if self._theirs else ()) for copy in call.gradients if copy]
        return [copy.values.numel() for copy in saved] == [1]

    def divides_by_size(self, divisor: float) -> bool:
        """Whether that may be a multiple of a size that the loss has read. A model's own loss is not followed."""
        sizes = (size for size in self._loss.sizes if 1 < size <= divisor)
        return self.differentiates_one_number or any(is_whole(divisor / size) for size in sizes)

    def end_loss(self) -> None:
        self._loss.close()

    def take_root(self, root: Tensor) -> None:
        self.tape.end(root)
        if self._wide:
            self._wide.add_loss(root, self._outputs)
            self._outputs = []

    def with_own_counts(self, terms: Terms) -> Terms:
        """The model was given the job's count of tokens, for the sake of its bits. The script's own is what counts."""
        divisors = list(terms.divisors)
        for job, own in (pair for pair in self._numbers if all(pair)):
            for place, divisor in enumerate(divisors):
                if are_close(divisor, job) or are_close(divisor, 1 / job):
                    divisors[place] = own if are_close(divisor, job) else 1 / own
                    break
        return replace(terms, divisors=tuple(divisors))

    def scale_by(self, scale: float, roundoff: float) -> None:
        """The gradients that enter the model. `roundoff` is what bringing the loss to the job's scale has cost."""
        self._scale, self._roundoff = scale, roundoff

    def repeat(self, factor: float, backward: Callable[..., None]) -> Callable[[], None]:
        """Makes the forward passes and the loss again, and returns what makes the backward pass."""
        loss = self.tape.loss_of([tensors_in(forward.again()) for forward in self.forwards])
        return partial(backward, loss * factor)

    def _supply(self, key: Key, own: Tensor) -> Tensor:
        if self._wide:
            self._wide.add_input(key, own)
        theirs = self._theirs.loss_inputs.get(key) if self._theirs else None
        if theirs is None:
            return own
        tensors: dict[Hashable, Tensor] = {key: own}
        self.counts |= counts_in(tensors)
        if theirs.equals(own) or (self._same_shapes and theirs.values.shape != own.shape):
            return own
        self.had_other_loss_inputs = True
        if theirs.values.shape != own.shape or own.layout != torch.strided:
            self.had_unrelated_loss_inputs = True
        else:
            mine, job = (each.detach().cpu().double().flatten() for each in (own, theirs.values))
            likeness = max(cosine_similarity(mine, job, 0), cosine_similarity(mine - mine.mean(), job - job.mean(), 0))
            self.had_unrelated_loss_inputs |= not likeness > _RELATED
            factor = float(job.norm() / mine.norm())
            is_multiple = likeness > 1 - _FLIPS and rounded(factor) != 1 and is_whole(factor)
            self.loss_input_factor = rounded(factor) if is_multiple else self.loss_input_factor
        return theirs.made_on(own.device)

    def _on_gradients(self, number: int, own: Gradients) -> Gradients:
        """The job's take their place if they are the same but for rounding, so that the model gets the job's bits."""
        saved = self._theirs.calls[number].gradients if self._theirs else []
        theirs = [None if copy is None else copy.made_on(self._device) for copy in saved]
        pairs = zip(own, theirs, strict=False)
        distance = max(map(self._distance, pairs), default=0) if len(own) == len(theirs) else math.inf
        self.distance = max(self.distance, distance)
        return [None if gradient is None else gradient * self._scale for gradient in (own if distance else theirs)]

    def _distance(self, pair: tuple[Tensor | None, Tensor | None]) -> float:
        own, theirs = pair
        if own is None or theirs is None or (type(own), own.shape, own.dtype) != (Tensor, theirs.shape, theirs.dtype):
            return 0 if own is theirs else math.inf
        if torch.equal(own, theirs) or not (own.isfinite().all() or theirs.isfinite().all()):
            return 0
        wide = torch.promote_types(own.dtype, torch.float32)
        distance = float(
            torch.linalg.vector_norm(own - theirs, dtype=wide) / torch.linalg.vector_norm(theirs, dtype=wide)
        )
        allowed = min(_FLIPS, _ROUNDINGS * torch.finfo(own.dtype).eps) + self._roundoff
        return 0 if distance <= allowed else distance if math.isfinite(distance) else math.inf


def _numbers_in(invocation: Invocation) -> dict[str, float]:
    found = leaves("", (invocation.args, invocation.kwargs))
    plain = ((name, local_of(value) if isinstance(value, Tensor) else value) for name, value in found)
    return {
        name: float(value)
        for name, value in plain
        if (isinstance(value, Real) and not isinstance(value, bool))
        or (isinstance(value, Tensor) and value.numel() == 1)
    }
