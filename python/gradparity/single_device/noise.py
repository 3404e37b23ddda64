"""Measures what rounding does to a step's gradients: a pass is made again with its roundings disturbed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..model.modules import Named, has_compiled_code
from ..recording.step import Step
from .passes import NotRepeatableError
from .repeater import Buckets, Repeat, Repeater


class Noise:
    """Of one step. Sketches are linear, so the passes' errors add up as they do in the gradients."""

    def __init__(self) -> None:
        self._is_known = True
        self._sums: Buckets = {}
        self._errors: Buckets = {}

    def add(self, gradients: Buckets, again: Buckets | None = None) -> None:
        """A pass that gave the job's own bits is not disturbed."""
        for name, buckets in gradients.items():
            self._sums[name] = self._sums.get(name, 0) + buckets
            if again is not None:
                self._errors[name] = self._errors.get(name, 0) + again.get(name, 0) - buckets

    def measure(
        self, step: Step, repeater: Repeater, gradients: Buckets, repeat: Repeat, is_exact: Callable[[], bool] = bool
    ) -> None:
        """An output is left alone where `is_exact` says that the forward pass has the job's values."""
        self._is_known &= can_be_disturbed(step)
        again = None
        with suppress(NotRepeatableError, torch.OutOfMemoryError), disturbed(step.modules, is_exact):
            again = repeater.gradients_of(step, repeat) if self._is_known else None
        self._is_known &= again is not None
        self.add(gradients, again)

    def header(self) -> dict[str, float]:
        """Relative errors, by key."""
        shares = {name: error.norm() / self._sums[name].norm() for name, error in self._errors.items()}
        return {f"grad/{name}": float(share) for name, share in shares.items() if share.isfinite() and self._is_known}


def can_be_disturbed(step: Step) -> bool:
    """In 16 bits, since the bounds of a wider type are sharp as they are.

    No hook runs in compiled code, and a router would choose other experts, which says nothing of rounding.
    """
    return step.precision.is_narrow() and not has_compiled_code(step.modules) and not step.routers.header()


@contextmanager
def disturbed(modules: list[Named], is_exact: Callable[[], bool] = bool, wide: bool = False) -> Iterator[None]:
    """With `wide`, outputs in fp32 are disturbed too."""
    dtypes = (torch.bfloat16, torch.float16, *[torch.float32] * wide)
    exact: dict[nn.Module, bool] = {}  # as at its first call, which a checkpoint repeats

    def disturb(module: nn.Module, _: Any, output: Any) -> Any:
        first = output[0] if type(output) is tuple and output else output
        if type(first) is not Tensor or first.dtype not in dtypes or first.is_nested:
            return None
        rounded = _Rounded.apply(first, exact.setdefault(module, is_exact()))
        return rounded if first is output else (rounded, *output[1:])

    with ExitStack() as stack:
        for named in (named for named in modules if not named.module._modules):
            stack.callback(named.module.register_forward_hook(disturb, prepend=True).remove)
        yield


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, values: Tensor, is_exact: bool) -> Tensor:
        try:
            values.data_ptr()
        except RuntimeError:  # a checkpoint's second pass has skipped the module, and left a placeholder
            return values.view_as(values)
        return values.clone() if is_exact else _rounded_otherwise(values)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _rounded_otherwise(gradient), None


def _rounded_otherwise(values: Tensor) -> Tensor:
    """One value in 16 moves to a neighbour, which is as large an error as one more rounding of them all.

    Which ones follows from their bits and places, so a checkpoint's second pass repeats the first.
    """
    bits = values.contiguous().view(torch.int16 if values.element_size() == 2 else torch.int32)
    places = torch.arange(bits.numel(), device=bits.device, dtype=torch.int32).view(bits.shape)
    lots = (places * 0x2F6B + bits).mul_(0x45D9F3B).bitwise_right_shift_(13).bitwise_and_(31)
    moved = (bits + (lots == 0).to(bits) - (lots == 1).to(bits)).view(values.dtype)
    return torch.empty_like(values).copy_(moved.where(moved.isfinite() & values.isfinite() & (values != 0), values))
