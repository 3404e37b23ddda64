"""Parameters that an engine trains through copies of its own, which may be wider, flattened and cut."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..capture.layout import Layout
from .parameters import Parameter
from .tensors import Part, UnreadableError


@dataclass(frozen=True)
class Master:
    """`size` elements of the flattened `held`, from `start` on, are the flattened parameter's from `offset` on."""

    held: Tensor | None = None  # what the optimizer holds; None on a rank that has no part
    start: int = 0
    offset: int = 0
    size: int = 0
    dtype: torch.dtype = torch.float32


class MasteredParameter(Parameter):
    """`gradient` gives the reduced gradient before any clip: this rank's range of it, or all of it."""

    def __init__(
        self, name: str, owner: str, tensor: Tensor, master: Master, gradient: Callable[[], Tensor | None]
    ) -> None:
        super().__init__(name, owner, tensor)
        self._master, self._gradient = master, gradient

    @property
    def held(self) -> Tensor:
        return self.tensor if self._master.held is None else self._master.held

    def value(self) -> Part:
        """The model's own copy where that is as good, since it shows the replicas too."""
        return super().value() if self.tensor.dtype == self._master.dtype else self._in_master(self._master.held)

    def copies(self) -> list[Part]:
        return [super().value(), self._in_master(self._master.held)]

    def gradient(self) -> Part | None:
        if self._master.size == 0:
            return self._in_master(None)
        gradient = self._gradient()
        return None if gradient is None else self._range(gradient.detach().reshape(-1))

    def clipped(self) -> Part | None:
        held = self._master.held
        return None if held is not None and held.grad is None else self._in_master(None if held is None else held.grad)

    def state(self, slot: Tensor) -> Part:
        if slot.ndim == 0:
            return Part(slot.detach(), Layout.whole(()))
        if slot.numel() != self.held.numel():
            raise UnreadableError("its shape is not that of the master weights")
        return self._in_master(slot)

    def _whole(self) -> Layout:
        return self._layouts.weight or Layout.whole(self.tensor.shape)

    def _in_master(self, like: Tensor | None) -> Part:
        if like is None:
            return self._range(self.tensor.new_empty(0, dtype=self._master.dtype))
        return self._range(like.detach().view(-1)[self._master.start :][: self._master.size])

    def _range(self, flat: Tensor) -> Part:
        layout, master = self._whole(), self._master
        if len(flat) == master.size == torch.Size(layout.extent).numel():
            return Part(flat.view(layout.extent), layout)
        if len(flat) != master.size:
            flat = flat[master.offset : master.offset + master.size]
        return Part(flat, replace(layout, flat=master.offset, flat_size=master.size))
