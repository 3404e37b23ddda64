"""Runs and records one captured step on one device."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.optim import Optimizer

from ..capture.files import WHOLE_MODEL
from ..capture.patterns import Patterns
from ..capture.precision import DTYPES, check_precision, short_name
from ..capture.reader import RankFile, keys_of
from ..errors import InputError
from ..model.optimizers import held_tensors, unwrap_optimizers
from ..model.sharded import ShardedModel
from ..pins.batches import CapturedBatch
from ..pins.captured_batch import WholeBatch
from ..pins.optimizer import RestoreOptimizer
from ..pins.pin import PinnedRun
from ..pins.routing import RestoreRouting
from ..pins.settings import RestoreSettings
from ..pins.tensor_files import moved
from ..pins.weights import RestoreWeights
from ..recording.api import recording_of
from ..recording.destination import Destination
from ..recording.options import Options
from ..recording.replay_support import ReplayStep, ReplaySupport
from ..recording.session import Session
from ..recording.step import Step
from ..registry import active

LossFunction = Callable[[Any, dict[str, Tensor]], Tensor]
OptimizerFactory = Callable[[Any], Optimizer | list[Optimizer]]


@dataclass(frozen=True)
class ReplayRun:
    """One of the captures that a replay writes."""

    folder: Path
    name: str  # the header's `run`
    dtype: torch.dtype | None  # the truth's, or None for the precision of the candidate
    last_step: int


class _Header(PinnedRun):
    def __init__(self, run: ReplayRun, step: int, batch: WholeBatch) -> None:
        super().__init__(step)
        self._run, self._copied = run, ["input", "param", "buffer", "state", *["argument"] * batch.copies_scale]

    def end_step(self, step: Step) -> dict[str, Any]:
        warnings = list(step.warnings)
        fields = super().end_step(step)
        if self._run.dtype is not None:
            step.warnings = warnings  # the reference has the same notes as the truth
        return fields | {"copied": self._copied, "last_step": self._run.last_step}


def replay_step(
    run: ReplayRun,
    files: list[RankFile],
    model: nn.Module,
    batch: WholeBatch,
    loss_of: LossFunction,
    factory: OptimizerFactory | None,
) -> list[str]:
    """Returns the replay's own warnings, which the reference's header holds too."""
    header, device = files[0].header, next(model.parameters()).device
    step = ReplayStep(model, device.type, header, run.dtype is not None, {}, list(batch.warnings))
    clips = _known_clips(files)
    if clips is None:
        step.warnings.append(f"the clip of step {header['step']} is not replayed: the capture has no threshold for it")
    unsharded = ShardedModel(model, mesh={}, roles={})
    optimizers = _optimizers(factory, unsharded, files, step.warnings) if factory else []
    pinned, capture = _Header(run, header["step"], batch), files[0].path.parent
    pins = [
        RestoreWeights(pinned, capture),
        RestoreOptimizer(pinned, capture),
        RestoreSettings(pinned, capture),  # a replay has no scheduler of its own
        CapturedBatch(pinned, {name: batch.tensors[name] for name in keys_of(files, "input")}),
        RestoreRouting.of_capture(pinned, files),
    ]
    with ExitStack() as stack:
        for adapter in active(ReplaySupport):
            stack.enter_context(adapter.replaying(step))
        pinned.note(step.warnings)
        options = _options(files, unsharded, step, batch.row_dim, clips is not None)
        destination, steps = Destination(run.folder, run.name), range(pinned.start, pinned.start + 1)
        pinned.session = Session(destination, unsharded, optimizers, steps, options, [*pins, pinned], steps.start)
        recording = stack.enter_context(recording_of(pinned.session))
        pinned.session.ensure_step()  # which restores the weights, before any is cast
        with torch.enable_grad():
            loss = _differentiate(model, header, batch, loss_of, run.dtype)
            if any("loss" in file.entries for file in files):
                recording.log(loss=loss)
            for clip in clips or ():
                keys = Patterns("clips", clip.get("keys") or "*")
                tensors = [tensor for name, tensor in model.named_parameters() if keys.match(f"grad/{name}")]
                torch.nn.utils.clip_grad_norm_(tensors, clip["max_norm"], float(clip.get("norm_type", 2)))
            for optimizer in optimizers:
                optimizer.step()
    model.zero_grad()
    return list(pinned.notes)


def _optimizers(
    factory: OptimizerFactory, model: ShardedModel, files: list[RankFile], warnings: list[str]
) -> list[Optimizer]:
    if not all(file.header.get("replay", {}).get("update") for file in files):
        step = files[0].header["step"]
        warnings.append(f"the update of step {step} is not replayed: it was skipped, or its state or clip is not known")
        return []
    optimizers = unwrap_optimizers(factory(model.root))
    own = {id(parameter.tensor) for parameter in model.parameters}
    if not all(id(tensor) in own for optimizer in optimizers for tensor in held_tensors(optimizer)):
        raise InputError("optimizer(model) must use the parameters of the model that it is given, a copy")
    return optimizers


def _options(files: list[RankFile], model: ShardedModel, step: ReplayStep, row_dim: int, clips: bool) -> Options:
    modules = {named.name or WHOLE_MODEL for named in model.modules}
    excluded = [f"grad/{name}" for name in step.candidate.get("replay", {}).get("excluded", ())]
    return Options(
        exclude=Patterns("exclude", excluded if clips else [*excluded, "clipped/*"]).of_keys(),
        activations=Patterns("activations", [name for name in keys_of(files, "activation") if name in modules]),
        precision=check_precision(step.precision),
        row_dim=row_dim,
    )


def _differentiate(
    model: nn.Module, header: Mapping[str, Any], batch: WholeBatch, loss_of: LossFunction, dtype: torch.dtype | None
) -> Tensor:
    """Runs the forward and backward passes in `dtype`, or else as the candidate did. Returns the loss."""
    hints = {} if dtype else header.get("replay", {})
    device, autocast = next(model.parameters()).device, hints.get("autocast")
    # Without the candidate's loss scale an fp16 reference would underflow more, and so widen the bounds.
    loss_scale = hints.get("loss_scale", 1.0)
    scaler = torch.amp.GradScaler(device.type, loss_scale, enabled=loss_scale != 1)
    casts = {} if dtype else _casts(model, header)
    narrow = next((cast.dtype for cast in casts.values()), None)
    inputs = {name: moved(values, device, dtype or narrow) for name, values in batch.tensors.items()}
    # The backward pass is inside too, as a checkpoint runs its module again.
    with _reparametrize_module(model, casts, tie_weights=True):
        with torch.autocast(device.type, DTYPES[autocast]) if autocast else nullcontext():
            loss = loss_of(model, inputs)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError("loss(model, batch) must return one number, as a tensor that has a gradient")
        scaler.scale(loss).backward()
    if scaler.is_enabled():
        scaler.unscale_(torch.optim.SGD(model.parameters()))  # which only lists the gradients
    return loss


def _casts(model: nn.Module, header: Mapping[str, Any]) -> dict[str, Tensor]:
    """Narrow copies of the weights, as the candidate's mixed-precision wrapper made them."""
    parameters = dict(model.named_parameters())
    compute = header.get("precision", {}).get("compute")
    # A capture from another writer says no more than its compute dtype.
    casts = (
        header["replay"]["casts"]
        if "replay" in header
        else {short_name("compute", compute): list(parameters)}
        if compute
        else {}
    )
    return {
        name: parameters[name].to(DTYPES[dtype])
        for dtype, names in casts.items()
        for name in names
        if name in parameters and parameters[name].is_floating_point() and parameters[name].dtype != DTYPES[dtype]
    }


def _known_clips(files: list[RankFile]) -> list[dict[str, Any]] | None:
    """What the candidate did between its gradients and its update. None where that cannot be repeated."""
    header = files[0].header
    whole = [] if header.get("max_norm") is None else [{"max_norm": header["max_norm"]}]
    clips: list[dict[str, Any]] = header.get("clips") or whole

    def is_known(file: RankFile) -> bool:
        hints = file.header.get("replay")
        if hints is None:  # another writer's
            return bool(clips) or not keys_of([file], "clipped")
        # Stored captures without the field say so by leaving the clipped gradients out.
        kept_clipped = "clipped/*" not in file.header.get("left_out", ()) and not hints.get("excluded")
        return bool(hints.get("clip", kept_clipped))

    return clips if all(map(is_known, files)) else None
