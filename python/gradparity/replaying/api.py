"""`replay`: makes the unsharded run from a sharded capture, so that no second job is needed."""

import copy
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..capture.files import claim_folder
from ..capture.reader import read_steps
from ..errors import InputError
from ..judge import assert_parity, diff
from ..judge.report import Report
from ..model.modules import walk
from ..model.parameters import find_parameters
from .batch import whole_batch
from .optimizers import OptimizerFactory
from .step import LossFunction, replay_step
from .weights import load_weights


@dataclass(frozen=True)
class Replay:
    """The three captures of a replay. The keywords of its methods are those of `gradparity.diff`."""

    reference: Path
    candidate: Path
    truth: Path | None

    def diff(self, **options: Any) -> Report:
        return diff(self.reference, self.candidate, truth=self.truth, **options)

    def assert_parity(self, **options: Any) -> Report:
        __tracebackhide__ = True
        return assert_parity(self.reference, self.candidate, truth=self.truth, **options)


def replay(
    candidate: str | os.PathLike[str],
    model: nn.Module,
    loss: LossFunction,
    out: str | os.PathLike[str],
    *,
    optimizer: OptimizerFactory | None = None,
    pad: Mapping[str, float] | None = None,
    truth: torch.dtype | None = torch.float64,
    overwrite: bool = False,
) -> Replay:
    """Runs each captured step on one device, and writes `out`/reference and `out`/truth.

    Every step starts from the candidate's weights, buffers and optimizer state, and takes all ranks' rows as one
    batch. The judge reports those stages as unchecked.

    Args:
        candidate: A capture that holds the inputs and the parameters.
        model: The unsharded model, on the device to use. It is copied, and its weights do not matter.
        loss: `loss(model, batch)` returns the loss of the whole batch. `batch` has the captured inputs by name.
        out: A folder for the two captures.
        optimizer: `optimizer(model)` makes the optimizer. Without it, the update is unchecked.
        pad: The padding value for each input whose length differs between ranks or microbatches.
        truth: The dtype of the truth, or None for no truth.
        overwrite: Delete earlier captures in `out`, where the default is to refuse.
    """
    if not isinstance(model, nn.Module) or not callable(loss):
        raise InputError("replay takes a capture's folder, a model, a function loss(model, batch), and a folder")
    if not (optimizer is None or callable(optimizer)):
        raise InputError("optimizer must be a function that makes one: lambda model: AdamW(model.parameters())")
    if truth not in (None, torch.float64, torch.float32):
        raise InputError(f"truth must be torch.float64, torch.float32 or None, not {truth!r}")
    if any(p.unit is not None or p.spec is not None for p in find_parameters(walk(model))):
        raise InputError("replay needs the unsharded model, but this one is sharded")
    if any(tensor.is_meta for tensor in model.parameters()):
        raise InputError("replay needs a model on a real device, but this one is on the meta device")
    out = Path(out).absolute()
    result = Replay(out / "reference", Path(candidate).absolute(), out / "truth" if truth else None)
    runs = [(result.reference, None), *([(result.truth, truth)] if result.truth else [])]
    if any(folder.resolve() == result.candidate.resolve() for folder, _ in runs):
        raise InputError(f"the replay would overwrite {result.candidate}; choose another folder for out")
    steps = [files for files in read_steps(result.candidate) if not any(f.header.get("aborted") for f in files)]
    if not steps:
        raise InputError(f"every step in {result.candidate} was aborted; `gradparity inspect` shows why")
    batches = [whole_batch(files, pad or {}) for files in steps]
    run_ids = {folder: uuid.uuid4().hex for folder, _ in runs}
    for folder, run in run_ids.items():
        claim_folder(folder, run, overwrite)
    for folder, dtype in runs:
        twin = copy.deepcopy(model)
        for files, batch in zip(steps, batches, strict=True):
            load_weights(twin, files, dtype)
            replay_step(files, twin, batch, loss, optimizer, dtype, folder, run_ids[folder])
    return result
