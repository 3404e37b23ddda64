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

from ..adapters.interface import ReplayStep
from ..adapters.registry import active
from ..capture.files import WHOLE_MODEL
from ..capture.patterns import Patterns
from ..capture.precision import DTYPES, short_name
from ..capture.reader import RankFile, keys_of
from ..errors import InputError
from ..model.modules import walk
from ..recording import Recording, record
from ..recording.options import Replayed
from ..routing.stored import sources_in
from .batch import WholeBatch
from .optimizers import OptimizerFactory, restored_optimizers
from .weights import moved

LossFunction = Callable[[Any, dict[str, Tensor]], Tensor]
_COPIED = ["input", "param", "buffer", "state"]


@dataclass(frozen=True)
class ReplayRun:
    """One of the captures that a replay writes."""

    folder: Path
    name: str  # the header's `run`
    dtype: torch.dtype | None  # the truth's, or None for the precision of the candidate
    last_step: int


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
    optimizers = restored_optimizers(factory, model, files, step.warnings) if factory else []
    with ExitStack() as stack:
        for adapter in active():
            stack.enter_context(adapter.replaying(step))
        recording = stack.enter_context(_recording(run, files, step, batch, optimizers, clips is not None))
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
    return step.warnings


def _recording(
    run: ReplayRun, files: list[RankFile], step: ReplayStep, batch: WholeBatch, optimizers: list[Optimizer], clips: bool
) -> Recording:
    modules = {named.name or WHOLE_MODEL for named in walk(step.model)}
    excluded = [f"grad/{name}" for name in step.candidate.get("replay", {}).get("excluded", ())]
    recording = record(
        run.folder,
        step.model,
        optimizers,
        activations=[name for name in keys_of(files, "activation") if name in modules],
        exclude=excluded if clips else [*excluded, "clipped/*"],
        mesh={},
        precision=step.precision,
        row_dim=batch.row_dim,
    )
    replayed = Replayed(
        run.name,
        step.candidate["step"],
        run.last_step,
        inputs={name: batch.tensors[name] for name in keys_of(files, "input")},
        copied=[*_COPIED, "argument"] if batch.copies_scale else _COPIED,
        warnings=[] if step.is_truth else list(dict.fromkeys(step.warnings)),
        sources=sources_in(files),
    )
    recording._session.replay(replayed)
    return recording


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
        # The first release said so only by leaving the clipped gradients out.
        earlier = "clipped/*" not in file.header.get("left_out", ()) and not hints.get("excluded")
        return bool(hints.get("clip", earlier))

    return clips if all(map(is_known, files)) else None
