"""Sees each random draw, and can put other values in its place.

A draw is kept as the state of its generator, from which it can be made again, so a mask takes no room.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..patching import Patches
from ..recording.lines import user_line
from ..recording.operators import Intercept, find_operator
from .generators import generator_state, set_generator_state
from .loaders import Loaders

_DROPOUT = "native_dropout"
_ALIGNMENT = 64  # elements, which is more than a kernel reads at once
_FILLS = (
    "bernoulli_.float",
    "normal_",
    "uniform_",
    "exponential_",
    "cauchy_",
    "geometric_",
    "log_normal_",
    "random_",
    "random_.from",
    "random_.to",
)
# What these draw depends on a tensor, so their values are kept.
_OTHERS = (
    "bernoulli_.Tensor",
    "multinomial",
    "poisson",
    "_standard_gamma",
    "_sample_dirichlet",
    "randperm.generator_out",
    "normal.Tensor_Tensor",
    "normal.Tensor_float",
    "normal.float_Tensor",
)


@dataclass(frozen=True)
class Draw:
    operator: str
    arguments: tuple[Any, ...]  # beside the tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # of the tensor that was filled, or of dropout's input
    dtype: torch.dtype
    state: Tensor
    values: Tensor | None
    at: str
    offset: int = 0  # of that tensor from an aligned address, in elements: CUDA's dropout draws in another order then

    def again(self, device: torch.device) -> Tensor:
        if self.values is not None:
            return self.values.to(device)
        own = generator_state(device)
        try:
            set_generator_state(device, self.state)
            span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
            storage = torch.empty(self.offset + max(span, 0), dtype=self.dtype, device=device)
            blank = storage.as_strided(self.shape, self.strides, self.offset)
            drawn = find_operator("aten", self.operator)(blank, *self.arguments)
        finally:
            set_generator_state(device, own)
        values: Tensor = drawn[1] if self.operator == _DROPOUT else drawn
        return values


class RngRecorder:
    """`on_draw(draw, device)` may return the values to use. A factory such as `torch.randn` takes them in any shape."""

    def __init__(self, on_draw: Callable[[Draw, torch.device], Tensor | None]) -> None:
        self._on_draw = on_draw
        self._paused = False
        self._reshaped: Tensor | None = None
        self.in_factory = False
        self._kernels = Intercept([_DROPOUT, *_FILLS, *_OTHERS], self._draw)
        for name in ("rand", "randn", "randint"):
            Patches().wrap(torch, name, self._factory, traceable=True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _factory(self, make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return make(*args, **kwargs)
        self.in_factory, self._reshaped = True, None
        try:
            made = make(*args, **kwargs)
        finally:
            self.in_factory = False
        return made if self._reshaped is None else self._reshaped.requires_grad_(made.requires_grad)

    def _draw(self, operator: str, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        # A compiler draws the inputs on which it times its kernels.
        is_compilers = torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None
        is_others = Loaders.fetching or torch.utils.data.get_worker_info() is not None or is_compilers
        if self._paused or is_others or first.is_meta:
            return run()
        generator, device = kwargs.get("generator"), first.device
        state = generator_state(device) if generator is None else generator.get_state()
        with self.paused():
            result = run()
            drawn = result[1] if operator == _DROPOUT else result
            kept = drawn.detach().to("cpu", copy=True) if operator in _OTHERS else None
            arguments = () if operator in _OTHERS else args[1:]
            like = first if operator == _DROPOUT else drawn
            layout, offset = (tuple(like.shape), like.stride(), like.dtype), int(like.storage_offset()) % _ALIGNMENT
            values = self._on_draw(Draw(operator, arguments, *layout, state, kept, user_line(), offset), device)
        if values is not None and values.shape != drawn.shape:
            self._reshaped = values
        elif values is not None:
            drawn.copy_(values)
            if operator == _DROPOUT:
                result[0].copy_(first * drawn * (0 if args[1] == 1 else 1 / (1 - args[1])))
        return result
