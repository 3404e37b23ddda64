"""Hugging Face's transformers."""

from collections.abc import Mapping
from typing import Any

from .interface import Adapter, Computation


class TransformersAdapter(Adapter):
    def precision(self, computation: Computation) -> Mapping[str, Any]:
        # It computes norms, softmax and losses in fp32 whatever the model's dtype.
        classes = (kind for module, _ in computation.modules for kind in type(module).__mro__)
        if computation.dtype == "fp64" and any(kind.__module__.startswith("transformers.") for kind in classes):
            return {"floor": "fp32"}
        return {}


ADAPTER = TransformersAdapter()
