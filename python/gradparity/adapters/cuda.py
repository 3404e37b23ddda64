"""TF32 in cuBLAS and cuDNN, and cuDNN's own dropout."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from ..model.modules import Named
from .interface import Adapter, Computation, ReplayStep

_DEVICE = "cuda"
# Each switch, and the modules that it affects. The last two are on by default.
_USERS = {"matmul": nn.Module, "conv": nn.modules.conv._ConvNd, "rnn": nn.RNNBase}
_HAS_SWITCHES = hasattr(torch.backends.cudnn, "conv")  # since PyTorch 2.9


class CudaAdapter(Adapter):
    def precision(self, computation: Computation) -> Mapping[str, Any]:
        users = tuple(_USERS[name] for name, on in _allowed().items() if on and computation.device == _DEVICE)
        used = any(dtype == "fp32" and isinstance(module, users) for module, dtype in computation.modules)
        return {"tf32": True} if used else {}

    def hidden_draws(self, modules: list[Named], device: str) -> str | None:
        recurrent = [named.module for named in modules if isinstance(named.module, nn.RNNBase)]
        drops = any(module.training and module.dropout and module.num_layers > 1 for module in recurrent)
        uses_cudnn = device == _DEVICE and torch.backends.cudnn.enabled
        return (
            "cuDNN's dropout in an RNN, unless torch.backends.cudnn.enabled is False" if drops and uses_cudnn else None
        )

    def replay_hints(self, device: str) -> Mapping[str, Any]:
        return {"tf32": _allowed()} if device == _DEVICE else {}

    @contextmanager
    def replaying(self, step: ReplayStep) -> Iterator[None]:
        declared = False if step.is_truth else (step.candidate.get("precision") or {}).get("tf32")
        wanted = step.candidate.get("replay", {}).get("tf32", {})
        # What was meant counts before what was found, and another writer's capture has no more than that.
        if declared is False or (declared and not any(wanted.values())):
            wanted = dict.fromkeys(_USERS, declared)
        if declared:
            step.precision["tf32"] = True
            if step.device != _DEVICE:
                step.warnings.append(f"the candidate used TF32, which a replay on {step.device} cannot round like")
        with ExitStack() as undo:
            # A run on a CPU is left to the process's settings, which reach that too.
            if wanted or step.device == _DEVICE:
                _allow({name: wanted.get(name, False) for name in _USERS}, undo)
            yield


def _allow(wanted: Mapping[str, bool], undo: ExitStack) -> None:
    """PyTorch has older switches too, whose readers raise where they disagree with the newer. So both are set."""
    backends: Any = torch.backends
    if not _HAS_SWITCHES:
        for switch, name in ((backends.cuda.matmul, "matmul"), (backends.cudnn, "conv")):
            undo.callback(setattr, switch, "allow_tf32", switch.allow_tf32)
            switch.allow_tf32 = wanted[name]
        return
    switches = _switches()
    changed = {name for name, switch in switches.items() if (switch.fp32_precision == "tf32") != wanted[name]}
    for switch in (*switches.values(), backends.mkldnn.matmul):
        undo.callback(_restore, switch, switch.fp32_precision)
    # Where an older one cannot be read, the process has already left it behind.
    with suppress(RuntimeError):
        if "matmul" in changed:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if wanted["matmul"] else "highest")
    with suppress(RuntimeError):
        if changed - {"matmul"}:
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = wanted["conv"]
    for name, switch in switches.items():
        if (switch.fp32_precision == "tf32") != wanted[name]:
            switch.fp32_precision = "tf32" if wanted[name] else "ieee"


def _switches() -> dict[str, Any]:
    backends: Any = torch.backends
    return {"matmul": backends.cuda.matmul, "conv": backends.cudnn.conv, "rnn": backends.cudnn.rnn}


def _allowed() -> dict[str, bool]:
    if not _HAS_SWITCHES:
        in_cudnn = torch.backends.cudnn.enabled and torch.backends.cudnn.allow_tf32
        return {"matmul": torch.backends.cuda.matmul.allow_tf32, "conv": in_cudnn, "rnn": in_cudnn}
    return {
        name: switch.fp32_precision == "tf32" and (name == "matmul" or torch.backends.cudnn.enabled)
        for name, switch in _switches().items()
    }


def _restore(switch: Any, precision: str) -> None:
    # A switch that is unset reads as the process's general one, and has to go on following that.
    for value in ("none", precision):
        if switch.fp32_precision != precision:
            switch.fp32_precision = value
