"""torchtitan. Its model is made of DTensors, and it clips through `torch.nn.utils`; those adapters see to both."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch.optim import Optimizer

from .interface import Adapter


class TorchtitanAdapter(Adapter):
    def members(self, optimizer: Any) -> list[Optimizer] | None:
        kinds = type(optimizer).__mro__  # the container's module differs from release to release
        is_container = any(
            k.__name__ == "OptimizersContainer" and k.__module__.startswith("torchtitan.") for k in kinds
        )
        return list(getattr(optimizer, "optimizers", ())) if is_container else None

    def loaders(self) -> Mapping[type, Callable[[list[Any]], Any]]:
        loader = getattr(sys.modules.get("torchtitan.components.data.loader"), "GrainDataLoader", None)
        return {loader: _joined} if loader else {}


def _joined(microbatches: list[Any]) -> Any:
    """Each is one run of packed tokens, with the counts by which the loss is divided."""

    def join(name: str) -> Any:
        values = [getattr(microbatch, name) for microbatch in microbatches]
        if not isinstance(values[0], torch.Tensor):
            return values[0]
        return torch.stack(values).sum(0) if name.endswith("_token_counts") else torch.cat(values)

    return replace(microbatches[0], **{field.name: join(field.name) for field in fields(microbatches[0])})
