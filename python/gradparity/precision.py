"""Works out the precision that a run is meant to use."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from .errors import InputError
from .files import PRECISIONS
from .modules import Named, accelerate_precision, join
from .parameters import FlatParameter, Parameter

_Policy = tuple[torch.dtype | None, torch.dtype | None]  # compute and reduce
_DTYPE_FIELDS = ("compute", "reduce", "master", "floor")
DTYPES = {name: dtype for dtype, name in PRECISIONS.items()}


def check_precision(declared: Mapping[str, Any]) -> dict[str, Any]:
    """The user's `precision` option, with dtypes spelt as the format spells them."""
    checked: dict[str, Any] = {}
    for field, value in declared.items():
        if field in _DTYPE_FIELDS:
            checked[field] = PRECISIONS.get(value, value) if isinstance(value, torch.dtype) else value
            if not isinstance(checked[field], str) or checked[field] not in DTYPES:
                raise InputError(f"precision: {field} is {value!r}; use one of {', '.join(DTYPES)}")
        elif field == "tf32":
            checked[field] = bool(value)
        elif field == "overrides" and isinstance(value, Mapping):
            checked[field] = {str(pattern): check_precision(inner) for pattern, inner in value.items()}
        else:
            fields = ", ".join([*_DTYPE_FIELDS, "tf32"])
            raise InputError(
                f"precision: cannot use {field}={value!r}; the fields are {fields} and a dict of overrides"
            )
    return checked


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
        seen = next(filter(None, self._autocast.values()), None) or DTYPES.get(
            accelerate_precision(self._modules) or ""
        )
        return PRECISIONS.get(seen) if seen else None

    def header(self, declared: Mapping[str, Any]) -> dict[str, Any]:
        """The policy of most elements, and overrides for the modules that have another. `declared` wins."""
        autocast = DTYPES.get(self.autocast() or "")
        ddp = self._ddp_policies()
        votes: dict[str, Counter[str]] = {field: Counter() for field in ("compute", "reduce", "master")}
        by_module: dict[str, dict[str, str]] = {}
        for parameter in self._parameters:
            compute, reduce = _wrapper_policy(parameter) or ddp.get(id(parameter.tensor), (None, None))
            # A module that did not run on this rank must not make its header differ from the others'.
            known = compute or parameter.name in self._weights or not self._weights
            compute = self._weight_dtype(parameter, ddp)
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

        header: dict[str, Any] = {field: count.most_common(1)[0][0] for field, count in votes.items() if count}
        overrides = {
            name: other
            for name, policy in by_module.items()
            if name
            and (other := {f: v for f, v in policy.items() if f not in ("master", *declared) and v != header[f]})
        }
        if overrides:
            header["overrides"] = overrides
        # transformers computes norms, softmax and losses in fp32 whatever the model's dtype.
        classes = (kind for named in self._modules for kind in type(named.module).__mro__)
        if header.get("compute") == "fp64" and any(kind.__module__.startswith("transformers.") for kind in classes):
            header["floor"] = "fp32"
        if self._uses_tf32():
            header["tf32"] = True
        return header | dict(declared)

    def casts(self) -> dict[str, list[str]]:
        """The parameters that the forward pass is given in another dtype, by that dtype."""
        ddp = self._ddp_policies()
        casts: dict[str, list[str]] = {}
        for parameter in self._parameters:
            dtype = self._weight_dtype(parameter, ddp)
            if dtype != parameter.value().values.dtype and dtype in PRECISIONS:
                casts.setdefault(PRECISIONS[dtype], []).append(parameter.name)
        return casts

    def _weight_dtype(self, parameter: Parameter, ddp: Mapping[int, _Policy]) -> torch.dtype:
        compute, _ = _wrapper_policy(parameter) or ddp.get(id(parameter.tensor), (None, None))
        return compute or self._weights.get(parameter.name, parameter.tensor.dtype)

    def _uses_tf32(self) -> bool:
        if self._device != "cuda":
            return False
        backends: Any = torch.backends
        convolves = any(isinstance(named.module, nn.modules.conv._ConvNd) for named in self._modules)
        return "tf32" in (backends.cuda.matmul.fp32_precision, convolves and backends.cudnn.conv.fp32_precision)

    def _ddp_policies(self) -> dict[int, _Policy]:
        policies: dict[int, _Policy] = {}
        for module in (named.module for named in self._modules):
            if not isinstance(module, nn.parallel.DistributedDataParallel):
                continue
            compute, reduce = (getattr(module.mixed_precision, name, None) for name in ("param_dtype", "reduce_dtype"))
            hooks = " ".join(getattr(hook, "__name__", "") for hook, _ in module._comm_hooks)
            reduce = next((dtype for name, dtype in DTYPES.items() if f"{name}_compress" in hooks), reduce)
            policies |= {id(tensor): (compute, reduce or tensor.dtype) for tensor in module.parameters()}
        return policies


def _wrapper_policy(parameter: Parameter) -> _Policy | None:
    """The dtypes in which FSDP computes with a parameter and reduces its gradient."""
    if isinstance(parameter, FlatParameter):
        return parameter.unit._fwd_bwd_param_dtype, parameter.unit._reduce_dtype
    if parameter.unit is None:
        return None
    policy = parameter.unit.mp_policy
    return policy.param_dtype, policy.reduce_dtype or policy.param_dtype or parameter.tensor.dtype


def casts_buffers(modules: list[Named]) -> bool:
    """Whether FSDP1 will cast the buffers once the first forward pass has begun."""
    wrappers = (named.module for named in modules if isinstance(named.module, FullyShardedDataParallel))
    return any(wrapper.mixed_precision.buffer_dtype is not None for wrapper in wrappers)
