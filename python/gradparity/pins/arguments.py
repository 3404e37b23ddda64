"""The arguments of a model's call, packed so that another process can make the same call."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, FunctionType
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

        def place_of(tensor: Tensor) -> int:
            if id(tensor) not in places:
                places[id(tensor)] = len(tensors)
                tensors.append(Copy.of(tensor))
            return places[id(tensor)]

        given = _by_place(args, kwargs)
        return Arguments({place: _Pickler(place_of).dumps(value) for place, value in given.items()}, tensors)

    def unpack(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`args` and `kwargs` are this process's own, and stand in for those without a pickle."""
        tensors = [copy.made_on(device) for copy in self.tensors]

        own = _by_place(args, kwargs)
        values = {
            place: own[place] if data is None else _Unpickler(data, tensors, own.get(place)).load()
            for place, data in self.pickles.items()
        }
        named = {place: value for place, value in values.items() if isinstance(place, str)}
        return tuple(value for place, value in values.items() if isinstance(place, int)), named


class _Code(str):
    """Names a local function within one argument."""


class _Pickler(pickle.Pickler):
    """A local function, such as flex attention's mask, is pickled as the values that it closes over.

    Its code is left to the other process, as two commands may differ in just that.
    """

    def __init__(self, place_of: Callable[[Tensor], int]) -> None:
        self._file, self._place_of = io.BytesIO(), place_of
        self.functions: dict[str, FunctionType] = {}
        super().__init__(self._file)

    def dumps(self, value: Any) -> bytes | None:
        try:
            self.dump(value)
        except Exception:
            return None
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> int | str | None:
        if isinstance(value, (nn.Module, nn.Parameter, torch.device, torch.Generator)):
            raise pickle.PicklingError  # each process has its own
        if isinstance(value, _Code):
            return str(value)
        return self._place_of(value) if isinstance(value, Tensor) else None

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, FunctionType) or "<" not in value.__qualname__:
            return NotImplemented
        self.functions[name := f"{len(self.functions)}, {value.__qualname__}"] = value
        return _closed_over, (_Code(name), value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()])


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[Tensor], own: Any) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors, self._own = tensors, own

    def persistent_load(self, place: int | str) -> Tensor | FunctionType:
        if isinstance(place, int):
            return self._tensors[place]
        (pickler := _Pickler(id)).dumps(self._own)
        if place not in pickler.functions:
            raise pickle.UnpicklingError(f"the script gives its model no function like the job's (number {place})")
        return pickler.functions[place]


def _closed_over(own: FunctionType, defaults: tuple[Any, ...] | None, values: list[Any]) -> FunctionType:
    function = FunctionType(own.__code__, own.__globals__, own.__name__, defaults, tuple(map(CellType, values)))
    function.__kwdefaults__ = own.__kwdefaults__
    return function


def _by_place(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    places: list[int | str] = [*range(len(args)), *kwargs]
    return dict(zip(places, (*args, *kwargs.values()), strict=True))
