"""Works out the precision that a run is meant to use."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..capture.precision import DTYPES, PRECISIONS, computes_in_fp32
from ..model.modules import Named, join
from ..model.parameters import Parameter
from ..registry import AdapterPart, active, first
from .replay_support import ReplaySupport


class Policy(NamedTuple):
    """The dtypes in which a wrapper computes with a parameter and reduces its gradient."""

    compute: torch.dtype | None = None
    reduce: torch.dtype | None = None


class Computation(NamedTuple):
    """What a step's forward pass was found to compute in."""

    device: str
    dtype: str | None  # of most of the model, by its short name
    modules: list[tuple[nn.Module, str | None]]  # each with its own


class Precision:
    """Joins the wrappers' policies with what the modules are seen to compute in."""

    def __init__(self, modules: list[Named], parameters: list[Parameter]) -> None:
        self._modules = modules
        self._parameters = [parameter for parameter in parameters if parameter.tensor.dtype in PRECISIONS]
        self._weights: dict[str, torch.dtype] = {}  # by parameter, as the forward pass found them
        self._autocast: dict[str, torch.dtype | None] = {}
        self._device = self._parameters[0].tensor.device.type if self._parameters else "cpu"

    def observe(self, name: str, module: nn.Module) -> None:
        """Called as a module's forward pass begins."""
        for label, weight in module._parameters.items():
            if weight is not None and weight.dtype in PRECISIONS:
                self._weights[join(name, label)] = weight.dtype
                self._device = weight.device.type
        enabled = torch.amp.is_autocast_available(self._device) and torch.is_autocast_enabled(self._device)
        self._autocast[name] = torch.get_autocast_dtype(self._device) if enabled else None

    def autocast(self) -> str | None:
        seen = next(filter(None, self._autocast.values()), None)
        if seen:
            return PRECISIONS.get(seen)
        hidden = first(adapter.autocast(self._modules) for adapter in active(PrecisionSource))
        return hidden if hidden in DTYPES else None

    def header(self, declared: Mapping[str, Any]) -> dict[str, Any]:
        """The policy of most elements, and overrides for the modules that have another. `declared` wins."""
        usual, by_module = self._found()
        header: dict[str, Any] = dict(usual)
        overrides = {
            name: other
            for name, policy in by_module.items()
            if name and (other := {f: v for f, v in policy.items() if f not in ("master", *declared) and v != usual[f]})
        }
        if overrides:
            header["overrides"] = overrides
        dtype = usual.get("compute")
        each = [(named.module, by_module.get(named.name, {}).get("compute", dtype)) for named in self._modules]
        computation = Computation(self._device, dtype, each)
        for adapter in active(PrecisionSource):
            header |= adapter.precision(computation)
        header |= declared
        if header.get("tf32") and not computes_in_fp32(header):
            del header["tf32"]  # it changes nothing there, and would only widen the bounds
        return header

    def compute(self) -> str | None:
        """The dtype in which most of the model computes."""
        return self.header({}).get("compute")

    def is_narrow(self) -> bool:
        return self.compute() in ("bf16", "fp16")

    def weights_in_use(self) -> str | None:
        """The dtype in which the forward pass gets most weights."""
        policies = self._policies()
        votes = Counter(PRECISIONS.get(self._weight_dtype(parameter, policies)) for parameter in self._parameters)
        return votes.most_common(1)[0][0] if votes else None

    def replay_hints(self) -> dict[str, Any]:
        """What a replay needs to round as this step did."""
        hints: dict[str, Any] = {"autocast": self.autocast(), "casts": self._casts()}
        for adapter in active(ReplaySupport):
            hints |= adapter.replay_hints(self._device)
        return hints

    def _casts(self) -> dict[str, list[str]]:
        """The parameters that the forward pass is given in another dtype, by that dtype."""
        policies = self._policies()
        casts: dict[str, list[str]] = {}
        for parameter in self._parameters:
            dtype = self._weight_dtype(parameter, policies)
            if dtype != parameter.value().values.dtype and dtype in PRECISIONS:
                casts.setdefault(PRECISIONS[dtype], []).append(parameter.name)
        return casts

    def _found(self) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
        """The policy of most elements, and that of each module."""
        autocast = DTYPES.get(self.autocast() or "")
        policies = self._policies()
        votes: dict[str, Counter[str]] = {field: Counter() for field in ("compute", "reduce", "master")}
        by_module: dict[str, dict[str, str]] = {}
        for parameter in self._parameters:
            compute, reduce = policies.get(parameter.name, Policy())
            # A module that did not run on this rank must not make its header differ from the others'.
            known = compute or parameter.name in self._weights or not self._weights
            compute = self._weight_dtype(parameter, policies)
            if compute != torch.float64:  # autocast leaves fp64 alone
                compute = self._autocast.get(parameter.owner, autocast) or compute
            value = parameter.value()
            policy = {"compute": compute} if known else {}
            if parameter.tensor.requires_grad:
                policy["master"] = value.values.dtype
                if reduce:
                    policy["reduce"] = reduce
            for field, dtype in policy.items():
                if dtype in PRECISIONS:
                    votes[field][PRECISIONS[dtype]] += math.prod(value.layout.shape)
                    by_module.setdefault(parameter.owner, {})[field] = PRECISIONS[dtype]

        return {field: count.most_common(1)[0][0] for field, count in votes.items() if count}, by_module

    def _weight_dtype(self, parameter: Parameter, policies: Mapping[str, Policy]) -> torch.dtype:
        wrapped = policies.get(parameter.name, Policy()).compute
        return wrapped or self._weights.get(parameter.name, parameter.tensor.dtype)

    def _policies(self) -> dict[str, Policy]:
        policies: dict[str, Policy] = {}
        for adapter in reversed(active(PrecisionSource)):
            policies |= adapter.policies(self._modules, self._parameters)
        return policies


def casts_buffers(modules: list[Named]) -> bool:
    return any(adapter.casts_buffers(modules) for adapter in active(PrecisionSource))


class PrecisionSource(AdapterPart):
    """The dtypes in which a framework computes."""

    def policies(self, modules: list[Named], parameters: list[Parameter]) -> Mapping[str, Policy]:
        """By the parameter's name."""
        return {}

    def autocast(self, modules: list[Named]) -> str | None:
        """The short name of an autocast dtype that no hook may see."""
        return None

    def casts_buffers(self, modules: list[Named]) -> bool:
        """Whether the buffers will be cast once the first forward pass has begun."""
        return False

    def precision(self, computation: Computation) -> Mapping[str, Any]:
        """Further fields of the header's `precision`."""
        return {}
