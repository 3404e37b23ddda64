"""The clipping functions of `torch.nn.utils`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from ..patching import Patches
from ..recording.events import Events
from .interface import Adapter


class ClipAdapter(Adapter):
    def attach(self, events: Events, patches: Patches) -> None:
        last_norm_type = 2.0  # the function that scales is not told it

        def norm(original: Callable[..., Tensor], tensors: Any, norm_type: Any = 2.0, *a: Any, **k: Any) -> Tensor:
            nonlocal last_norm_type
            last_norm_type = float(norm_type)
            return events.norm(lambda: original(tensors, norm_type, *a, **k))

        def by_norm(
            original: Callable[..., None], parameters: Any, max_norm: Any, total_norm: Tensor, *a: Any, **k: Any
        ) -> None:
            tensors = _listed(parameters)

            def call() -> Tensor:
                original(tensors, max_norm, total_norm, *a, **k)
                return total_norm

            events.clip(tensors, call, max_norm, last_norm_type)

        def by_value(original: Callable[..., None], parameters: Any, *a: Any, **k: Any) -> None:
            tensors = _listed(parameters)
            events.before_value_clip(tensors)
            original(tensors, *a, **k)

        # `clip_grad_norm_` looks these two up when it runs, however the loop imported it.
        for owner, prefix in ((clip_grad, "_"), (torch.nn.utils, "")):
            patches.wrap(owner, f"{prefix}get_total_norm", norm)
            patches.wrap(owner, f"{prefix}clip_grads_with_norm_", by_norm)
        patches.wrap(torch.nn.utils, "clip_grad_value_", by_value)


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
