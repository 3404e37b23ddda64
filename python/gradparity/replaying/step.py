"""Runs and records one captured step on one device."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from ..capture.patterns import Patterns
from ..capture.precision import DTYPES
from ..capture.reader import RankFile, keys_of
from ..errors import InputError
from ..model.modules import walk
from ..recording import record
from .optimizers import OptimizerFactory, restored_optimizers
from .weights import moved

LossFunction = Callable[[Any, dict[str, Tensor]], Tensor]


def replay_step(
    files: list[RankFile],
    model: nn.Module,
    batch: dict[str, Tensor],
    loss_of: LossFunction,
    factory: OptimizerFactory | None,
    dtype: torch.dtype | None,
    folder: Path,
    run: str,
) -> None:
    """`dtype` is the truth's, or None for the precision of the candidate."""
    header = files[0].header
    hints = header.get("replay", {})
    optimizers = restored_optimizers(factory, model, files) if factory else []
    row_dim = next((e.get("row_dim", 0) for k, (e, *_) in files[0].entries.items() if k.startswith("input/")), 0)
    modules = {named.name for named in walk(model)}
    recording = record(
        folder,
        model,
        optimizers,
        activations=[name for name in keys_of(files, "activation") if name in modules],
        exclude=[f"{kind}/{name}" for kind in ("grad", "clipped") for name in hints.get("excluded", ())],
        mesh={},
        row_dim=row_dim,
    )
    recording._session.replay(run, header["step"], {name: batch[name] for name in keys_of(files, "input")})
    device = next(model.parameters()).device
    autocast = None if dtype else hints.get("autocast")
    # Without the candidate's loss scale an fp16 reference would underflow more, and so widen the bounds.
    loss_scale = 1.0 if dtype else hints.get("loss_scale", 1.0)
    scaler = torch.amp.GradScaler(device.type, loss_scale, enabled=loss_scale != 1)
    with recording, torch.enable_grad():
        casts = {} if dtype else _casts(model, header)
        narrow = next((cast.dtype for cast in casts.values()), None)
        inputs = {name: moved(values, device, dtype or narrow) for name, values in batch.items()}
        # The backward pass is inside too, as a checkpoint runs its module again.
        with _reparametrize_module(model, casts, tie_weights=True):
            with torch.autocast(device.type, DTYPES[autocast]) if autocast else nullcontext():
                loss = loss_of(model, inputs)
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise InputError("loss(model, batch) must return one number, as a tensor that has a gradient")
            scaler.scale(loss).backward()
        if scaler.is_enabled():
            scaler.unscale_(torch.optim.SGD(model.parameters()))  # which only lists the gradients
        if any("loss" in file.entries for file in files):
            recording.log(loss=loss)
        _clip(model, header)
        for optimizer in optimizers:
            optimizer.step()
    model.zero_grad()


def _casts(model: nn.Module, header: Mapping[str, Any]) -> dict[str, Tensor]:
    """Narrow copies of the weights, as the candidate's mixed-precision wrapper made them."""
    parameters = dict(model.named_parameters())
    compute = header.get("precision", {}).get("compute")
    # A capture from another writer says no more than its compute dtype.
    casts = header["replay"]["casts"] if "replay" in header else {compute: list(parameters)} if compute else {}
    return {
        name: parameters[name].to(DTYPES[dtype])
        for dtype, names in casts.items()
        for name in names
        if name in parameters and parameters[name].is_floating_point() and parameters[name].dtype != DTYPES[dtype]
    }


def _clip(model: nn.Module, header: Mapping[str, Any]) -> None:
    whole = [{"keys": ["*"], "max_norm": header["max_norm"]}] if "max_norm" in header else []
    for clip in header.get("clips", whole):
        keys = Patterns("clips", clip["keys"])
        tensors = [tensor for name, tensor in model.named_parameters() if keys.match(f"grad/{name}")]
        torch.nn.utils.clip_grad_norm_(tensors, clip["max_norm"], float(clip.get("norm_type", 2)))
