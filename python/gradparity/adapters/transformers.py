"""Hugging Face's transformers."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.layout import Layout, equal_cut
from ..errors import InputError
from ..model.mesh import Evidence, Group, Mesh, ranks_along
from ..model.modules import Named, join
from ..model.parameters import Claim, Parameter, Placement
from ..model.tensors import is_distributed
from ..patching import Patches
from ..recording.events import Events
from .interface import Adapter, Computation, ReplayStep

_COUNT = "num_items_in_batch"
_IGNORED = -100
_BALANCE = "load_balancing_loss_func"
_BALANCE_ARGUMENTS = ["gate_logits", "num_experts", "top_k", "attention_mask"]


class TransformersAdapter(Adapter):
    # Its own tensor parallelism cuts weights into plain tensors, and marks their modules.

    def groups(self, modules: list[Named], specs: Sequence[Any]) -> Iterator[Group]:
        meshes = {
            id(mesh): mesh for named in modules if (mesh := vars(named.module).get("_hf_device_mesh")) is not None
        }
        for mesh in meshes.values():
            yield Group(ranks_along(mesh, mesh.ndim - 1), "tp", "tensor", Evidence.CUT)

    def claims(self, modules: list[Named]) -> Iterator[Claim]:
        for model in (
            named for named in modules if vars(named.module).get("_tp_size") and hasattr(named.module, "tp_plan")
        ):
            prefix = join(model.name, "")
            for named in (named for named in modules if join(named.name, "").startswith(prefix)):
                for label, tensor in named.module._parameters.items():
                    name = join(named.name, label)
                    if tensor is not None and not is_distributed(tensor):
                        parameter = _planned(name, named.name, tensor, model.module, name.removeprefix(prefix))
                        yield from [Claim(named.module, label, parameter)] if parameter else []

    def output_layout(self, module: nn.Module, output: Tensor, mesh: Mesh) -> tuple[Layout, int] | None:
        styles = {vars(each).get("_hf_tp_plan") for each in module.modules()} - {None}
        is_block = any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)
        whole = is_block and styles and "sequence_parallel" not in styles and not is_distributed(output)
        return (Layout.whole(output.shape), 0) if whole else None

    def precision(self, computation: Computation) -> Mapping[str, Any]:
        # It computes norms, softmax and losses in fp32 whatever the model's dtype.
        classes = (kind for module, _ in computation.modules for kind in type(module).__mro__)
        if computation.dtype == "fp64" and any(kind.__module__.startswith("transformers.") for kind in classes):
            return {"floor": "fp32"}
        return {}

    def attach(self, events: Events, patches: Patches) -> None:
        def balance(original: Callable[..., Any], logits: Any, experts: Any, top_k: int, mask: Any) -> Any:
            def over(rows: list[int], count: int) -> Any:
                own = tuple(layer.unflatten(0, (count, -1))[rows].flatten(0, 1) for layer in logits)
                return original(own, experts, top_k, None if mask is None else mask[rows])

            split = events.per_rank(over) if isinstance(logits, tuple) else None
            return original(logits, experts, top_k, mask) if split is None else split

        # Each family of models has its own copy of the auxiliary loss.
        for name in {kind.__module__ for named in events.modules for kind in type(named.module).__mro__}:
            function = getattr(sys.modules.get(name), _BALANCE, None) if name.startswith("transformers.") else None
            if function is not None and list(inspect.signature(function).parameters) == _BALANCE_ARGUMENTS:
                patches.wrap(sys.modules[name], _BALANCE, partial(_by_position, balance))

    def is_count(self, name: str) -> bool:
        return name.rpartition(".")[2] == _COUNT

    def recounts(self, name: str, inputs: Mapping[str, list[Tensor]]) -> list[int] | None:
        """The Trainer counts every label but -100. A causal model's loss has no term for each row's first."""
        if not self.is_count(name):
            return None
        labels, shifted = (
            inputs.get(name.removesuffix(_COUNT) + key) or inputs.get(key) for key in ("labels", "shift_labels")
        )
        views = [labels, labels and [part[..., 1:] if part.ndim > 1 else part for part in labels], shifted]
        # Other losses ignore another negative label.
        masks = [[part != _IGNORED for part in view] for view in views if view]
        masks += [[part >= 0 for part in view] for view in views if view]
        return [sum(int(part.sum()) for part in mask) for mask in masks] or None

    def replaying(self, step: ReplayStep) -> AbstractContextManager[None]:
        # The grouped kernels for experts have no fp64, and the plain loop computes the same.
        if any(weight.dtype == torch.float64 for weight in step.model.parameters()):
            for module in step.model.modules():
                if callable(choose := getattr(module, "set_experts_implementation", None)):
                    choose("eager")
        return nullcontext()


def _by_position(around: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    return around(original, *bound.args)


class _CutParameter(Parameter):
    def __init__(self, name: str, owner: str, tensor: Tensor, dim: int, sections: int, mesh: Any) -> None:
        super().__init__(name, owner, tensor)
        self._cut = (dim % tensor.ndim, sections, mesh.size(), mesh.get_local_rank())

    def _declared(self, placement: Placement | None) -> Layout | None:
        return equal_cut(self.tensor.shape, *self._cut)


def _planned(name: str, owner: str, tensor: Tensor, model: Any, own_name: str) -> Parameter | None:
    """None for a parameter that is whole."""
    plans = sys.modules.get("transformers.integrations.tensor_parallel")
    if plans is None or not hasattr(plans, "_get_parameter_tp_plan"):  # later releases cut weights into DTensors
        return None
    style = plans._get_parameter_tp_plan(own_name, model.tp_plan or {})
    if style is None:
        return None
    styles = plans.ALL_PARALLEL_STYLES
    dims = styles.plan_to_bias_dim if tensor.ndim == 1 else styles.plan_to_weight_dim
    if style not in dims:
        raise InputError(f"{name} has the tensor-parallel style {style!r}, which is not supported")
    sections = 2 if style.startswith("packed") else 1
    return (
        None if dims[style] is None else _CutParameter(name, owner, tensor, dims[style], sections, model._device_mesh)
    )
