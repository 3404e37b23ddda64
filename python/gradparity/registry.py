"""Which adapters are in use. Each package states what it asks of them as an AdapterPart, and so knows none."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, TypeVar

from .errors import InputError, brief


class AdapterPart:
    """The methods of an adapter for one job. `gradparity.adapters.Adapter` has all the parts."""


_T = TypeVar("_T")
_Part = TypeVar("_Part", bound=AdapterPart)

# Each adapter, and the module that the job must have imported for it to be loaded. Earlier ones answer first.
_BUILT_IN = {
    "fsdp1.Fsdp1Adapter": "torch",
    "fsdp2.Fsdp2Adapter": "torch",
    "ddp.DdpAdapter": "torch",
    "dtensor.DTensorAdapter": "torch",
    "pipelining.PipeliningAdapter": "torch.distributed.pipelining",
    "checkpoint.CheckpointAdapter": "torch",
    "compile.CompileAdapter": "torch",
    "clip.ClipAdapter": "torch",
    "amp.AmpAdapter": "torch",
    "optim.OptimAdapter": "torch",
    "cuda.CudaAdapter": "torch",
    "accelerate.AccelerateAdapter": "accelerate.state",
    "deepspeed.DeepSpeedAdapter": "deepspeed.runtime.engine",
    "megatron_core.MegatronCoreAdapter": "megatron.core.optimizer.optimizer",
    "lightning.LightningAdapter": "lightning_utilities",
    "torchtitan.TorchtitanAdapter": "torchtitan",
    "torchao.TorchaoAdapter": "torchao.float8.float8_linear",
    # These go by conventions that other code follows too, and import nothing of their framework.
    "transformers.TransformersAdapter": "torch",
    "megatron.MegatronAdapter": "torch",
}
_FRAMEWORKS = set(_BUILT_IN.values())
_added: list[AdapterPart] = []


def active(part: type[_Part]) -> list[_Part]:
    """It is asked for each tensor."""
    kind: type = part
    found = _found(kind, *map(sys.modules.__contains__, _FRAMEWORKS))
    return [adapter for adapter in (*_added, *_installed()) if isinstance(adapter, part)] + found


def dormant() -> dict[str, Callable[[], AdapterPart]]:
    """What loads each of the others, by the module that the job has not imported yet."""
    return {module: functools.partial(_load, name) for name, module in _BUILT_IN.items() if module not in sys.modules}


@contextmanager
def registered(adapter: AdapterPart) -> Iterator[None]:
    """Puts an adapter before the built-in ones while the block runs."""
    _added.insert(0, adapter)
    try:
        yield
    finally:
        _added.remove(adapter)


def first(answers: Iterable[_T | None]) -> _T | None:
    """The answer of the first adapter that has one."""
    for answer in answers:
        if answer is not None:
            return answer
    return None


@functools.cache
def _installed() -> list[AdapterPart]:
    """Those that other packages name in the entry point group `gradparity.adapters`: instances, or their classes."""
    adapters = []
    for entry in entry_points(group="gradparity.adapters"):
        try:
            loaded = entry.load()
            adapters.append(loaded() if isinstance(loaded, type) else loaded)
        except Exception as error:
            raise InputError(f"the adapter {entry.name} ({entry.value}) does not load: {brief(error)}") from error
        if not isinstance(adapters[-1], AdapterPart):
            raise InputError(f"the entry point {entry.name} ({entry.value}) must name a gradparity.adapters.Adapter")
    return adapters


@functools.cache
def _found(part: type, *_imported: bool) -> list[Any]:
    built_in = (_load(name) for name, framework in _BUILT_IN.items() if framework in sys.modules)
    return [adapter for adapter in built_in if isinstance(adapter, part)]


@functools.cache
def _load(name: str) -> AdapterPart:
    adapter: AdapterPart = resolve_name(f"{__package__}.adapters.{name}")()
    return adapter
