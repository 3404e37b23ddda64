"""A model's parameters under their unsharded names, whichever wrapper holds them."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..capture.layout import Block, Layout, Split, declared_layout
from ..errors import InputError
from ..registry import AdapterPart, active, first
from .mesh import Mesh
from .modules import Named, join
from .tensors import Part, UnreadableError, is_distributed, part_of

Placement = Callable[[str, Tensor], Split | Block | None]


@dataclass(frozen=True)
class Layouts:
    """Where this rank's tensors for one parameter lie in the whole ones. None is for a tensor that tells that itself.

    The three differ where an engine keeps whole weights, and cuts the gradients or the optimizer's state.
    """

    weight: Layout | None = None
    gradient: Layout | None = None
    state: Layout | None = None  # of the slots that have one value for each element

    @staticmethod
    def alike(layout: Layout | None) -> "Layouts":
        return Layouts(layout, layout, layout)


class Parameter:
    """One parameter of the unsharded model. An adapter subclasses it where weights are not tensors of their own."""

    def __init__(self, name: str, owner: str, tensor: Tensor, unit: Any = None) -> None:
        self.name, self.owner = name, owner  # `owner` is the name of its module
        self.tensor = tensor  # what an optimizer or a clip is given
        self.unit = unit  # the wrapper's object for it, if that reduces a copy of its gradient
        self._adapters = active(ParameterStorage)
        self._mesh = Mesh()
        self._layouts = Layouts()

    @property
    def identity(self) -> object:
        """The same for every name of a tied weight."""
        return id(self.tensor)

    @property
    def held(self) -> Tensor:
        """What an optimizer holds in its place, if not the tensor itself."""
        return self.tensor

    @property
    def has_one_copy(self) -> bool:
        """Whether the next forward pass would see a change to its value. A wrapper may have gathered it already."""
        return type(self) is Parameter

    @property
    def spec(self) -> Any:
        """A framework's own description of how it is sharded. Only adapters look inside."""
        return first(adapter.spec(self.tensor) for adapter in self._adapters)

    def place(self, mesh: Mesh, placement: Placement | None) -> None:
        self._mesh = mesh
        declared = self._declared(placement)
        found = first(adapter.layouts(self, mesh, declared) for adapter in self._adapters)
        self._layouts = found or Layouts.alike(declared)

    def value(self) -> Part:
        return part_of(self.tensor, self._mesh, self._layouts.weight)

    def copies(self) -> list[Part]:
        """Views of all that holds its values, for loading others."""
        return [self.value()]

    def raw_gradient(self) -> Tensor | None:
        kept = first(adapter.gradient(self) for adapter in self._adapters)
        return self.tensor.grad if kept is None else kept

    def gradient(self) -> Part | None:
        gradient = self.raw_gradient()
        return None if gradient is None else part_of(gradient, self._mesh, self._layouts.gradient)

    def clipped(self) -> Part | None:
        """The gradient that the optimizer gets."""
        return self.gradient()

    def leaf(self) -> Tensor | None:
        """The tensor whose gradient autograd accumulates. Several parameters may share one."""
        return self.tensor

    def contribution(self, gradient: Tensor) -> Part:
        """This parameter's share of a gradient that autograd produced for the leaf."""
        return part_of(gradient, self._mesh, self._layouts.weight)

    def state(self, slot: Tensor) -> Part:
        """Places one tensor of the optimizer's state for this parameter."""
        outer = self._layouts.state
        if outer != self._layouts.weight:
            return self._state_apart(slot, outer)
        if slot.shape == self.tensor.shape and is_distributed(slot) == is_distributed(self.tensor):
            return part_of(slot, self._mesh, outer)
        value = self.value()
        if slot.ndim == 0 or value.layout.is_whole or (is_distributed(slot) and outer is None):
            return part_of(slot, self._mesh)
        if slot.shape == value.values.shape:
            return Part(slot.detach(), value.layout)
        raise UnreadableError("its shape does not tell which part of the whole it is")

    def _state_apart(self, slot: Tensor, outer: Layout | None) -> Part:
        """For state that is not cut as the weight is."""
        if outer is None or slot.ndim == 0:
            return part_of(slot, self._mesh)
        if slot.shape == outer.extent if outer.flat is None else slot.ndim == 1:
            return part_of(slot, self._mesh, outer)
        raise UnreadableError("its shape is not that of the state's shard")

    def _declared(self, placement: Placement | None) -> Layout | None:
        return ask(placement, self.name, self.tensor, self._mesh)


@dataclass(frozen=True)
class Claim:
    """An adapter's word on what a module holds under a label. None is for a wrapper's own tensor."""

    module: nn.Module
    label: str
    parameter: Parameter | None


def ask(placement: Placement | None, name: str, tensor: Tensor, mesh: Mesh) -> Layout | None:
    """The layout that the user's function declares for a tensor, if any."""
    return declared_layout(name, placement(name, tensor), tensor.shape, mesh.places()) if placement else None


def find_parameters(modules: list[Named]) -> list[Parameter]:
    """In the unsharded model's order. A tied weight appears once, under its first name."""
    adapters = active(ParameterStorage)
    claims: dict[int, dict[str, Parameter | None]] = {}
    for claim in (claim for adapter in adapters for claim in adapter.claims(modules)):
        claims.setdefault(id(claim.module), {}).setdefault(claim.label, claim.parameter)
    found: dict[object, Parameter] = {}
    for named in modules:
        held = claims.get(id(named.module), {})
        for label, tensor in named.module._parameters.items():
            if tensor is not None and label not in held:
                name = join(named.name, label)
                for adapter in adapters:
                    adapter.check_parameter(name, tensor)
                held[label] = Parameter(name, named.name, tensor)
        for parameter in filter(None, held.values()):
            found.setdefault(parameter.identity, parameter)
    for name, count in Counter(parameter.name for parameter in found.values()).items():
        if count > 1:
            raise InputError(
                f"two stages on this rank each have a parameter {name}; keep the whole model's names in each stage, "
                "and let a tied weight be one tensor on a rank"
            )
    return list(found.values())


def are_hidden(before: list[Parameter], now: list[Parameter]) -> bool:
    """Whether stand-ins have taken the parameters' places, as under `functional_call` or inside some wrappers."""
    fewer = {parameter.name for parameter in now} < {parameter.name for parameter in before}
    return fewer or not all(isinstance(parameter.tensor, nn.Parameter) for parameter in now)


def find_buffers(modules: list[Named]) -> dict[str, Tensor]:
    found: dict[int, tuple[str, Tensor]] = {}
    for named in modules:
        for label, tensor in named.module._buffers.items():
            if tensor is not None:
                found.setdefault(id(tensor), (join(named.name, label), tensor))
    return dict(found.values())


class ParameterStorage(AdapterPart):
    """Where a framework keeps weights and gradients."""

    def claims(self, modules: list[Named]) -> Iterable[Claim]:
        """The parameters that a wrapper has taken over from their modules."""
        return ()

    def check_parameter(self, name: str, tensor: Tensor) -> None:
        """Raises InputError for an unclaimed parameter that cannot be recorded."""

    def spec(self, tensor: Tensor) -> Any:
        """The framework's own description of a sharded weight."""
        return None

    def layouts(self, parameter: Parameter, mesh: Mesh, declared: Layout | None) -> Layouts | None:
        """`declared` is what the user's placement function says of the weight."""
        return None

    def gradient(self, parameter: Parameter) -> Tensor | None:
        """The local gradient, where it is kept elsewhere than in `grad`."""
        return None
