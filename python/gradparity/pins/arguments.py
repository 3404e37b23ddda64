"""The arguments of a model's call, packed so that another process can make the same call."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..model.tensors import local_of


@dataclass(frozen=True)
class Copy:
    """A tensor's values on the CPU."""

    values: Tensor
    on_device: bool = False
    requires_grad: bool = False

    @staticmethod
    def of(tensor: Tensor) -> "Copy":
        return Copy(local_of(tensor).to("cpu", copy=True), tensor.device.type != "cpu", tensor.requires_grad)

    def made_on(self, device: torch.device) -> Tensor:
        return self.values.to(device if self.on_device else "cpu", copy=True).requires_grad_(self.requires_grad)

    def equals(self, tensor: Tensor) -> bool:
        own, other = self.values, local_of(tensor)
        if own.is_nested or other.is_nested or (own.layout, other.layout) != (torch.strided, torch.strided):
            return False
        return (own.shape, own.dtype) == (other.shape, other.dtype) and torch.equal(own, other.cpu())


@dataclass(frozen=True)
class Arguments:
    """Each is a pickle whose tensors stand apart, by its position or name. It is None for one that has no pickle."""

    pickles: dict[int | str, bytes | None]
    tensors: list[Copy]

    @staticmethod
    def pack(args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        tensors: list[Copy] = []
        places: dict[int, int] = {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if isinstance(value, (nn.Module, nn.Parameter, torch.device, torch.Generator)):
                    raise pickle.PicklingError  # each process has its own
                if isinstance(value, Tensor) and id(value) not in places:
                    places[id(value)] = len(tensors)
                    tensors.append(Copy.of(value))
                return places[id(value)] if isinstance(value, Tensor) else None

        def packed(value: Any) -> bytes | None:
            try:
                Pickler(file := io.BytesIO()).dump(value)
            except Exception:
                return None
            return file.getvalue()

        return Arguments({place: packed(value) for place, value in _by_place(args, kwargs).items()}, tensors)

    def unpack(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`args` and `kwargs` are this process's own, and stand in for those without a pickle."""
        tensors = [copy.made_on(device) for copy in self.tensors]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Tensor:
                return tensors[place]

        own = _by_place(args, kwargs)
        values = {
            place: own[place] if data is None else Unpickler(io.BytesIO(data)).load()
            for place, data in self.pickles.items()
        }
        named = {place: value for place, value in values.items() if isinstance(place, str)}
        return tuple(value for place, value in values.items() if isinstance(place, int)), named


def _by_place(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    places: list[int | str] = [*range(len(args)), *kwargs]
    return dict(zip(places, (*args, *kwargs.values()), strict=True))
