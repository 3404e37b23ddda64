"""Describes how a run is set up before any pin changes that, since a pin may hide the very difference under study."""

import math
import platform
import re
import sys
from collections import Counter
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..model.modules import has_compiled_code
from ..model.optimizers import describe_optimizer
from ..patching import Patches
from ..recording.calls import Invocation
from ..recording.graph import nodes_behind
from ..recording.lines import LIBRARIES
from ..recording.session import Session
from ..recording.step import Step
from .outputs import differentiable
from .pin import Pin, PinnedRun

_PACKAGES = (
    *("torch", "transformers", "accelerate", "deepspeed", "lightning", "pytorch_lightning", "megatron.core", "peft"),
    *("trl", "diffusers", "torchtitan", "torchao", "timm", "triton", "flash_attn", "transformer_engine", "numpy"),
)
_PASSING_ON = ("_DDPSink", "_Boundary")  # are no part of the model
_MOVING = re.compile(  # values about, which is no arithmetic
    "(Unsafe)?(View|Split.*)|Reshape.*|T|Transpose|Permute|Alias|AsStrided|Clone|ToCopy|Expand|Slice|Select|Unbind|"
    "(Uns|S)queeze|Cat|Stack|AccumulateGrad|RegisterPost.*|_?(To|From)TorchTensor|Redistribute"
)
_MOST_LOGGED = 32


class DescribeSetup(Pin):
    """Comes before the pins that change the optimizer's settings."""

    def __init__(self, run: PinnedRun) -> None:
        super().__init__(run)
        self.graph = ""  # a digest of the first forward pass's operators, and of what implements them
        self.microbatches: int | None = None  # the script's own, where a reference adds others
        self._kernels: list[str] = []
        self._settings: dict[str, dict[str, None]] = {}  # the distinct values of each
        self._logged: dict[str, list[float]] = {}  # by the line that took them from a tensor
        for name in ("item", "__float__"):
            Patches().wrap(Tensor, name, self._read, traceable=True)

    def after_model(self, invocation: Invocation) -> None:
        if not self.graph:
            counts = _operators_of(differentiable(invocation.output))
            self.graph = blake2b(
                repr((sorted(counts.items()), _versions(), _device_of(self.run.session))).encode(), digest_size=8
            ).hexdigest()
            self._kernels = sorted(name for name in counts if not _MOVING.fullmatch(name))

    def begin_step(self) -> None:
        self._settings.clear()

    def before_update(self, optimizer: Optimizer) -> None:
        for entry in describe_optimizer(optimizer, self.run.session.parameters):
            for name, value in (("optimizer", entry["name"]), *entry["settings"].items()):
                if name not in ("initial_lr", "name") and value is not False:
                    label = name if name == "optimizer" else f"the optimizer's {name}"
                    self._settings.setdefault(label, {})[f"{value:.6g}" if type(value) is float else str(value)] = None

    def end_step(self, step: Step) -> dict[str, Any]:
        if self.run.index != self.run.start and not step.options.keeps_all_state:
            return {"graph": self.graph}
        precision = step.precision.header(step.options.precision)
        setup = {f"the {name} dtype": precision[name] for name in ("compute", "reduce", "master") if name in precision}
        setup |= {name: "on" for name in ("tf32", "float8") if precision.get(name)}
        setup |= {"compilation": "on"} if has_compiled_code(step.modules) else {}
        setup |= {
            "the layout": step.mesh.describe(),
            "the number of microbatches": str(self.microbatches or step.batch.forwards),
        }
        setup |= {"the device": _device_of(self.run.session), "Python": platform.python_version()}
        setup |= {name: ", ".join(values) for name, values in self._settings.items()}
        setup |= _versions() | _modules_settings(step)
        logged = {line: values[0] for line, values in self._logged.items() if len(values) == 1}
        return {"setup": setup, "kernels": self._kernels, "graph": self.graph, "logged": logged}

    def _read(self, read: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        value = read(tensor)
        if torch.compiler.is_compiling() or type(value) is not float or self.run.index != self.run.start:
            return value
        frame = sys._getframe(2)
        while frame.f_back and frame.f_code.co_name == "__format__":
            frame = frame.f_back
        file = frame.f_code.co_filename
        if not file.startswith(LIBRARIES) and math.isfinite(value) and len(self._logged) < _MOST_LOGGED:
            self._logged.setdefault(f"{Path(file).name}:{frame.f_lineno}", []).append(value)
        return value


def _modules_settings(step: Step) -> dict[str, str]:
    """Those that no weight shows."""
    found: dict[str, dict[str, None]] = {}
    for module in (named.module for named in step.modules if type(named.module).__module__.startswith("torch.nn.")):
        for name in (name for name in ("momentum", "eps", "p") if type(vars(module).get(name)) is float):
            found.setdefault(f"{type(module).__name__}'s {name}", {})[f"{vars(module)[name]:g}"] = None
    return {name: ", ".join(values) for name, values in found.items()}


def _versions() -> dict[str, str]:
    loaded = {name: vars(sys.modules[name]).get("__version__") for name in _PACKAGES if name in sys.modules}
    return {name: str(version) for name, version in loaded.items() if version}


def _device_of(session: Session) -> str:
    device = session.parameters[0].tensor.device
    if device.type == "cpu":
        return f"a CPU ({torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()})"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _operators_of(outputs: list[Tensor]) -> Counter[str]:
    """As autograd names them, without the word Backward."""
    names = (re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2]) for node in nodes_behind(outputs))
    return Counter(name for name in names if name not in _PASSING_ON)
