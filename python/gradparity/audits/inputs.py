"""Audits the model's inputs in the joined step, which a script may have computed from its whole batch."""

import torch
from torch import Tensor

from ..pins.batches import RestoreBatches
from ..pins.pin import Pin
from ..pins.rows import with_rows
from ..recording.audit import Audit
from ..recording.calls import Call, Plan
from ..recording.lines import user_line

_LEAST_ROWS, _LEAST_FEATURES = 4, 16  # fewer fit a line by chance, or by design as evenly spaced timesteps do
_ROUNDINGS, _LEAST_TOLERANCE, _CLEAR = 4, 1e-4, 8


class AuditInputs(Pin):
    """Comes after `batches`. Rows that it cannot match are mostly other data, which is no fault."""

    def __init__(self, batches: RestoreBatches) -> None:
        super().__init__(batches.run)
        self._batches = batches

    def begin_forward(self, call: Call, plan: Plan) -> Plan:
        batches, run = self._batches, self.run
        if run.index == batches.joins_from > 0 and batches.matches is None and call.number == call.stage == 0:
            theirs = batches.first_rank.forwards[run.index][0].inputs
            for name, own in with_rows(call.inputs).items():
                if name in theirs and is_normalised_otherwise(theirs[name], own):
                    text = f"each rank shifts or scales the model's input {name} by statistics of its own rows"
                    advice = "take the mean and the deviation over all ranks, or use constants"
                    run.audits.append(Audit("batches", text, "data_mismatch", run.index, user_line(), advice))
        return plan


def is_normalised_otherwise(part: Tensor, whole: Tensor) -> bool:
    """Whether each feature of `part` is that of the first rows of `whole`, but for an offset and a factor."""
    if not (part.is_floating_point() and part.shape[1:] == whole.shape[1:] and _LEAST_ROWS <= len(part) < len(whole)):
        return False
    tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * torch.finfo(part.dtype).eps)
    theirs, own = (each[: len(part)].reshape(len(part), -1).double() for each in (part, whole))
    varies = (own != own[0]).any(0)
    theirs, own = theirs[:, varies], own[:, varies]
    difference, theirs, own = theirs - own, theirs - theirs.mean(0), own - own.mean(0)
    rest = theirs - own * (theirs * own).sum(0) / own.square().sum(0)
    allowed = tolerance * theirs.norm()
    return bool(varies.sum() >= _LEAST_FEATURES and rest.norm() < allowed and difference.norm() > _CLEAR * allowed)
