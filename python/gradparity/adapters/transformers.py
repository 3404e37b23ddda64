"""Hugging Face's transformers."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .interface import Adapter, Computation, ReplayStep

_COUNT = "num_items_in_batch"
_IGNORED = -100


class TransformersAdapter(Adapter):
    def precision(self, computation: Computation) -> Mapping[str, Any]:
        # It computes norms, softmax and losses in fp32 whatever the model's dtype.
        classes = (kind for module, _ in computation.modules for kind in type(module).__mro__)
        if computation.dtype == "fp64" and any(kind.__module__.startswith("transformers.") for kind in classes):
            return {"floor": "fp32"}
        return {}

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


ADAPTER = TransformersAdapter()
