"""`replay`: makes the unsharded run from a sharded capture, so that no second job is needed."""

import copy
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.optim import Optimizer

from .errors import InputError, say
from .files import claim_folder
from .judge import assert_parity, diff
from .modules import walk
from .optimizers import unwrap_optimizers
from .options import Patterns
from .parameters import find_buffers, find_parameters
from .precision import DTYPES
from .reader import RankFile, assemble, keys_of, read_steps
from .recording import record
from .report import Report

LossFunction = Callable[[Any, dict[str, Tensor]], Tensor]
OptimizerFactory = Callable[[Any], Optimizer | list[Optimizer]]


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
    batches = [_batch(files, pad or {}) for files in steps]
    run_ids = {folder: uuid.uuid4().hex for folder, _ in runs}
    for folder, run in run_ids.items():
        claim_folder(folder, run, overwrite)
    for folder, dtype in runs:
        twin = copy.deepcopy(model)
        for files, batch in zip(steps, batches, strict=True):
            _load_weights(twin, files, dtype)
            _replay_step(files, twin, batch, loss, optimizer, dtype, folder, run_ids[folder])
    return result


def _replay_step(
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
    optimizers = _restored_optimizers(factory, model, files) if factory else []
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
        inputs = {name: _moved(values, device, dtype or narrow) for name, values in batch.items()}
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


def _moved(values: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    return values.to(device, dtype if dtype and values.is_floating_point() else values.dtype, copy=True)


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


def _load_weights(model: nn.Module, files: list[RankFile], dtype: torch.dtype | None) -> None:
    modules = walk(model)
    folder = files[0].path.parent
    parameters = {parameter.name: parameter.tensor for parameter in find_parameters(modules)}
    captured = keys_of(files, "param")
    if missing := [name for name in parameters if name not in captured]:
        example = f"its parameters are named like {captured[0]}" if captured else "record with param/* included"
        raise InputError(f"{folder} lacks param/{missing[0]}, which the model has; {example}")
    buffers = set(keys_of(files, "buffer"))
    for kind, tensors in (("param", parameters), ("buffer", find_buffers(modules))):
        for name, tensor in tensors.items():
            values = tensor.data
            if kind == "param" or name in buffers:
                values = assemble(files, f"{kind}/{name}")
                values = torch.view_as_complex(values) if tensor.is_complex() else values
            if values.shape != tensor.shape:
                shapes = f"{list(values.shape)}, but the model's has {list(tensor.shape)}"
                raise InputError(f"{folder}: {kind}/{name} has the shape {shapes}")
            # A buffer keeps the model's dtype, so that a cast in the candidate still shows.
            tensor.data = _moved(values, tensor.device, dtype or (tensor.dtype if kind == "buffer" else None))


def _restored_optimizers(factory: OptimizerFactory, model: nn.Module, files: list[RankFile]) -> list[Optimizer]:
    header = files[0].header
    if not all(file.header.get("replay", {}).get("update") for file in files):
        say(f"the update of step {header['step']} is not replayed: it was skipped, or its state or clip is not known")
        return []
    optimizers = unwrap_optimizers(factory(model))
    names = {id(parameter.tensor): parameter.name for parameter in find_parameters(walk(model))}
    rates = {name: e["settings"].get("lr") for e in header.get("optimizers", ()) for name in e["parameters"]}
    slots: dict[str, list[str]] = {}
    for key in keys_of(files, "state"):
        name, _, slot = key.rpartition("/")
        slots.setdefault(name, []).append(slot)
    for optimizer, group in ((each, group) for each in optimizers for group in each.param_groups):
        for tensor in group["params"]:
            if id(tensor) not in names:
                raise InputError("optimizer(model) must use the parameters of the model that it is given, a copy")
            name = names[id(tensor)]
            if rates.get(name) is not None:  # a scheduler's doing
                group["lr"] = rates[name]
            for slot in slots.get(name, ()):
                key = f"state/{name}/{slot}"
                values = assemble(files, key)
                if any(entry.get("number") for file in files for entry in file.entries.get(key, ())):
                    optimizer.state[tensor][slot] = values.item()
                elif slot == "step":
                    on_device = group.get("fused") or group.get("capturable")
                    optimizer.state[tensor][slot] = values.to(tensor.device if on_device else "cpu")
                else:
                    wide = tensor.dtype if tensor.element_size() > values.element_size() else None
                    optimizer.state[tensor][slot] = _moved(values, tensor.device, wide)
    return optimizers


def _batch(files: list[RankFile], pad: Mapping[str, float]) -> dict[str, Tensor]:
    """The rows of all data ranks, and the arguments on which they agree."""
    places: dict[tuple[int, ...], list[RankFile]] = {}
    for file in files:
        places.setdefault(file.data_place(), []).append(file)
    pieces: dict[str, list[Tensor]] = {}
    arguments: dict[str, list[Tensor]] = {}
    row_dim = 0
    for _, group in sorted(places.items()):
        keys = [(f"input/{name}", name) for name in keys_of(group, "input")]
        keys += [(f"microbatch/{rest}", rest.partition("/")[2]) for rest in keys_of(group, "microbatch")]
        if not keys:
            raise InputError(f"{group[0].path} holds no inputs; record with input/* included")
        for key, name in keys:
            row_dim = group[0].entries[key][0].get("row_dim", 0)
            pieces.setdefault(name, []).append(assemble(group, key, rows=True))
        for name in keys_of(group, "argument"):
            arguments.setdefault(name, []).append(assemble(group, f"argument/{name}"))
    batch = {name: _joined(name, parts, row_dim, pad.get(name)) for name, parts in pieces.items()}
    for name, (first, *rest) in arguments.items():
        if len(rest) + 1 == len(places) and all(torch.equal(first, other) for other in rest):
            batch[name] = first
    first_rows = [[parts[i] for parts in pieces.values() if len(parts) == len(places)] for i in range(len(places))]
    if len(places) > 1 and first_rows[0] and all(map(torch.equal, first_rows[0], first_rows[1])):
        say("two data ranks were given the same rows, which a replay cannot judge; is the loader sharded?")
    return batch


def _joined(name: str, parts: list[Tensor], row_dim: int, padding: float | None) -> Tensor:
    longest = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    padded = []
    for part in parts:
        missing = [0 if dim == row_dim else size - part.shape[dim] for dim, size in enumerate(longest)]
        if any(missing):
            if padding is None:
                raise InputError(f"the input {name} differs in length between batches; pass pad={{{name!r}: VALUE}}")
            part = nn.functional.pad(part, [side for size in reversed(missing) for side in (0, size)], value=padding)
        padded.append(part)
    return torch.cat(padded, row_dim)
