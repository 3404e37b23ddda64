"""What a step's clips were, and the moment at which a hand-written one begins."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..model.parameters import Parameter
from ..model.tensors import byte_range, local_of
from .changes import NORMS
from .operators import Observer

# With the name of the factor's argument, and its exponent.
_SCALINGS = {
    "mul_.Tensor": ("other", 1),
    "div_.Tensor": ("other", -1),
    "_foreach_mul_.Tensor": ("other", 1),
    "_foreach_div_.Tensor": ("other", -1),
    "_foreach_mul_.Scalar": ("scalar", 1),
    "_foreach_div_.Scalar": ("scalar", -1),
}


@dataclass
class Clip:
    names: list[str]
    max_norm: float
    norm_type: float = 2.0
    norm: Tensor | None = None


def _continues(first: Clip, second: Clip) -> bool:
    same_norm = first.norm is not None and second.norm is not None and bool(first.norm == second.norm)
    alike = (first.max_norm, first.norm_type) == (second.max_norm, second.norm_type)
    return same_norm and alike and set(first.names).isdisjoint(second.names)


def describe_clips(clips: list[Clip], trained: set[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header's fields, and the norms by key."""
    keys = ["grad_norm"] if len(clips) == 1 else [f"grad_norm/{index}" for index in range(len(clips))]
    norms = {key: clip.norm for key, clip in zip(keys, clips, strict=True) if clip.norm is not None}
    if len(clips) == 1 and clips[0].norm_type == 2 and trained <= set(clips[0].names):
        # An infinite threshold is a way to ask for the norm alone.
        return {"max_norm": clips[0].max_norm} if math.isfinite(clips[0].max_norm) else {}, norms
    general = [
        {
            "keys": [f"grad/{name}" for name in clip.names if name in trained],
            "norm_type": "inf" if clip.norm_type == math.inf else clip.norm_type,
            "max_norm": min(clip.max_norm, torch.finfo(torch.float64).max),
            "norm_key": key,
        }
        for key, clip in zip(keys, clips, strict=True)
    ]
    return {"clips": general} if general else {}, norms


class MeasuredNorm:
    """A norm of all gradients that clipped nothing. It is the step's only if they are the same when they are read."""

    def __init__(self, norm: Tensor, parameters: list[Parameter]) -> None:
        self.norm, self._parameters = norm, parameters
        self._lengths = self._local_lengths()

    def still_holds(self) -> bool:
        return self._lengths == self._local_lengths()

    def _local_lengths(self) -> list[float | None]:
        gradients = (parameter.raw_gradient() for parameter in self._parameters)
        return [None if gradient is None else float(local_of(gradient).norm()) for gradient in gradients]


class HandClip:
    """Calls `on_start` just before a loop's own clip changes the first gradient.

    Clipping cancels any common factor, so gradients that were read after it would hide a wrong scale. A clip is taken
    to be an in-place scaling of a gradient that follows a norm and shrinks it, unless the factor is the number of
    ranks over a whole number: that is a mean over ranks, microbatches or tokens, and belongs to the gradient.
    """

    def __init__(self, parameters: list[Parameter], ranks: int, on_start: Callable[[], None]) -> None:
        self._parameters, self._ranks, self._on_start = parameters, ranks, on_start
        self.saw_norm = self.started = False

    def observers(self) -> dict[str, Observer]:
        scalings = {name: partial(self._scaling, *factor) for name, factor in _SCALINGS.items()}
        return {**dict.fromkeys(NORMS, self._norm), **scalings}

    def _norm(self, _: dict[str, Any]) -> None:
        self.saw_norm = True

    def _scaling(self, argument: str, exponent: int, arguments: dict[str, Any]) -> None:
        if not self.saw_norm or self.started:
            return
        targets, factor = arguments["self"], arguments[argument]
        if isinstance(factor, Tensor) and (factor.numel() != 1 or not byte_range(factor)):
            return
        changed = [byte_range(target) for target in ([targets] if isinstance(targets, Tensor) else targets)]
        gradients = filter(None, (byte_range(parameter.raw_gradient()) for parameter in self._parameters))
        if not any(held.start in target or target.start in held for held in gradients for target in changed):
            return
        value = float(local_of(factor) if isinstance(factor, Tensor) else factor)
        value = value if exponent > 0 else 1 / value if value else math.inf
        narrow = isinstance(factor, Tensor) and factor.element_size() < 4
        if value >= 1 or value < 0 or (not narrow and self._is_mean(value)):
            return
        self.started = True
        self._on_start()

    def _is_mean(self, factor: float) -> bool:
        count = self._ranks / factor if factor > 0 else math.inf
        return math.isfinite(count) and math.isclose(count, round(count), rel_tol=torch.finfo(torch.float32).eps)


class Clips:
    """All that changed a step's gradients on their way to the optimizer."""

    def __init__(self, by_hand: HandClip) -> None:
        self.by_hand = by_hand
        self.by_norm: list[Clip] = []
        self.by_value = False
        self.marked = False  # the loop said that its own clip begins
        self.declared: Clip | None = None  # the threshold that the loop logged
        self.logged_norm: Tensor | None = None

    def forget(self) -> None:
        """The gradients have changed again, so what seemed a clip was part of them."""
        self.by_norm.clear()
        self.by_hand.saw_norm = self.by_hand.started = False

    def add(self, clip: Clip) -> None:
        # One clip may take several calls, as where experts lie on a mesh of their own.
        last = self.by_norm[-1] if self.by_norm else None
        if last and _continues(last, clip):
            last.names = last.names + clip.names
            return
        # After another kind of clip its norm is no longer that of the recorded gradients.
        self.by_norm.append(replace(clip, norm=None) if self.by_value else clip)

    def are_known(self) -> bool:
        """Whether thresholds tell how the gradients became what the optimizer received."""
        own = self.marked or (self.by_hand.started and not self.by_norm)
        return not (self.by_value or (own and self.declared is None))

    def thresholds(self) -> list[Clip]:
        return self.by_norm or ([self.declared] if self.declared else [])

    def describe(self, trained: set[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The header's fields, and the norms by key."""
        fields, norms = describe_clips(self.thresholds(), trained)
        if self.logged_norm is not None and len(self.by_norm) <= 1 and not self.by_value:
            norms.setdefault("grad_norm", self.logged_norm)
        if self.are_known():
            return fields, norms
        # A threshold would claim to explain `clipped/*`. Without one, a norm is read as the L2 norm of all gradients.
        return {}, {} if "clips" in fields else norms
