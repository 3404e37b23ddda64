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

from ..capture.files import claim_folder, list_files
from ..capture.reader import RankFile, keys_of, read_steps
from ..errors import InputError, say
from ..judge import assert_parity, diff
from ..judge.report import Report
from ..model.modules import walk
from ..model.parameters import find_buffers, find_parameters
from ..pins.captured_batch import whole_batch
from .step import LossFunction, OptimizerFactory, ReplayRun, replay_step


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
    batch. The judge reports those stages as unchecked. The optimizer's numeric settings are the candidate's too.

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
    dtypes = {result.reference: None, **({result.truth: truth} if result.truth else {})}
    if any(_holds(folder, result.candidate) for folder in dtypes):
        raise InputError(f"the replay would overwrite {result.candidate}; choose another folder for out")
    steps = [files for files in read_steps(result.candidate) if not any(f.header.get("aborted") for f in files)]
    if not steps:
        raise InputError(f"every step in {result.candidate} was aborted; `gradparity inspect` shows why")
    batches = [whole_batch(files, pad or {}) for files in steps]
    runs = [ReplayRun(folder, uuid.uuid4().hex, dtype, steps[-1][0].header["step"]) for folder, dtype in dtypes.items()]
    for run in runs:
        claim_folder(run.folder, run.name, overwrite)
    said: set[str] = set()
    for run in runs:
        twin = copy.deepcopy(model)
        for files, batch in zip(steps, batches, strict=True):
            _fit_to_capture(twin, files, run.dtype)
            for warning in replay_step(run, files, twin, batch, loss, optimizer):
                if warning not in said:
                    said.add(warning)
                    say(warning)
    return result


def _fit_to_capture(model: nn.Module, files: list[RankFile], dtype: torch.dtype | None) -> None:
    """Checks names and shapes, and casts the parameters to `dtype`, or else to the capture's."""
    modules, folder = walk(model), files[0].path.parent
    tensors = {f"param/{parameter.name}": parameter.tensor for parameter in find_parameters(modules)}
    for key, tensor in (tensors | {f"buffer/{name}": each for name, each in find_buffers(modules).items()}).items():
        file = next((file for file in files if key in file.entries), None)
        if file is None and key in tensors:
            names = keys_of(files, "param")
            example = f"its parameters are named like {names[0]}" if names else "record with param/* included"
            raise InputError(f"{folder} lacks {key}, which the model has; {example}")
        if file and (shape := file.entries[key][0]["shape"]) != [*tensor.shape, *[2] * tensor.is_complex()]:
            raise InputError(f"{folder}: {key} has the shape {shape}, but the model's has {list(tensor.shape)}")
        if tensor.is_floating_point():
            # A buffer keeps the model's dtype, so that a cast in the candidate still shows.
            tensor.data = tensor.data.to(dtype or (file.dtype_of(key) if file and key in tensors else tensor.dtype))


def _holds(folder: Path, capture: Path) -> bool:
    """Whether the capture lies in the folder, or shares a file with it through any kind of link."""
    if capture.resolve().is_relative_to(folder.resolve()):
        return True
    return folder.is_dir() and capture.is_dir() and bool(_inodes(folder) & _inodes(capture))


def _inodes(folder: Path) -> set[tuple[int, int]]:
    found = (path.stat() for path in list_files(folder).values() if path.exists())
    return {(status.st_dev, status.st_ino) for status in found}
