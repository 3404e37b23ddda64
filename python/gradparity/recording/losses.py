"""Turns what the loop logs, once per step or once per microbatch, into a step's loss and tokens."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..model.tensors import local_of


def check_scalar(name: str, value: object) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise InputError(f"log: {name} must be one number, but it has the shape {list(value.shape)}")
    elif not hasattr(value, "__float__"):
        raise InputError(f"log: {name} must be one number, but it is a {type(value).__name__}")


def scalar(value: Tensor | float) -> Tensor:
    """A copy on the CPU."""
    if isinstance(value, Tensor):
        return local_of(value).reshape(()).to("cpu", copy=True)
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def root_tensor(tensors: Any, weights: Any) -> Tensor | None:
    """What a backward pass differentiates, if that is one number."""
    if isinstance(tensors, (list, tuple)) and len(tensors) == 1:
        tensors = tensors[0]
    if isinstance(weights, (list, tuple)) and len(weights) == 1:
        weights = weights[0]
    is_plain = weights is None or (type(weights) is Tensor and weights.numel() == 1 and float(weights) == 1)
    return tensors if is_plain and isinstance(tensors, Tensor) and tensors.numel() == 1 else None


def backward_root(tensors: Any, weights: Any) -> float:
    """The same as a number, or NaN."""
    root = root_tensor(tensors, weights)
    return math.nan if root is None else float(local_of(root))


@dataclass
class Losses:
    logged: list[Tensor] = field(default_factory=list)
    tokens: list[Tensor] = field(default_factory=list)
    # What each backward pass started from, without the loss scale; NaN where that was not one number.
    backward: list[float] = field(default_factory=list)
    size: float = 0  # that the step's loss would have if none of its terms cancelled, where they were seen

    def values(self) -> dict[str, Tensor]:
        """By key. With accumulation the mean of `microbatch_loss` is `loss`, unless the loop weights by tokens."""
        values = {}
        tokens = torch.stack([count.double() for count in self.tokens]) if self.tokens else None
        if tokens is not None:
            if bool((tokens == tokens.round()).all()):
                tokens = tokens.long()
            values["tokens"] = tokens.sum()
        if not self.logged:
            return values
        logged = torch.stack(self.logged)
        count = len(self.backward)
        if count > 1 and self._logged_shares():
            each = torch.tensor(self.backward, dtype=torch.float64) * count
            values["loss"] = each.mean().to(logged.dtype)
        elif tokens is not None and len(tokens) == len(logged) > 1:
            each = logged
            # A microbatch without tokens has a mean of NaN, and no weight.
            values["loss"] = ((logged.double() * tokens)[tokens != 0].sum() / tokens.sum()).to(logged.dtype)
        else:
            each = logged
            values["loss"] = logged.mean()
        if tokens is not None and len(tokens) == len(each) > 1:
            values |= {"microbatch_tokens": tokens, "microbatch_loss": each.to(logged.dtype)}
        return values

    def _logged_shares(self) -> bool:
        """Whether the loop logged what it differentiated, before or after dividing by the number of microbatches.

        Then the step's loss is the sum of what was differentiated, even if only the last microbatch was logged.
        """
        count = len(self.backward)
        if len(self.logged) not in (1, count) or any(map(math.isnan, self.backward)):
            return False
        pairs = list(zip(self.logged, self.backward[-len(self.logged) :], strict=True))
        dtype = self.logged[0].dtype
        # A division and a loss scale round once each. A Python number came from an fp32 tensor, most likely.
        tolerance = 4 * torch.finfo(dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32).eps
        return any(
            all(math.isclose(float(loss), share * factor, rel_tol=tolerance) for loss, share in pairs)
            for factor in (1, count)
        )
