"""What an adapter tells the recorder and a replay about one framework."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
    from torch.distributed.device_mesh import DeviceMesh
    from torch.optim import Optimizer

    from ..capture.layout import Layout
    from ..model.mesh import Group, Mesh
    from ..model.modules import Named
    from ..model.parameters import Claim, Layouts, Parameter
    from ..recording.events import Events
    from ..recording.patches import Patches


class Policy(NamedTuple):
    """The dtypes in which a wrapper computes with a parameter and reduces its gradient."""

    compute: torch.dtype | None = None
    reduce: torch.dtype | None = None


class Computation(NamedTuple):
    """What a step's forward pass was found to compute in."""

    device: str
    dtype: str | None  # of most of the model, by its short name
    modules: list[tuple[nn.Module, str | None]]  # each with its own


class EngineUpdate(NamedTuple):
    """What an engine says of the update that it has just made."""

    max_norm: float | None  # of its L2 clip over all gradients
    norm: Tensor | float | None  # as it computed that, without a loss scale
    skipped: bool = False


class ReplayStep(NamedTuple):
    """One step that is about to be replayed. Adapters add to the last two fields."""

    model: nn.Module  # the replay's own copy, with its weights loaded
    device: str
    candidate: Mapping[str, Any]  # that step's header
    is_truth: bool
    precision: dict[str, Any]  # to declare
    warnings: list[str]


class Adapter:
    """An adapter overrides what its framework changes. None, False or nothing means that it has no say.

    Every adapter is asked about every model, since frameworks mix. An exception is never taken for an answer: it
    refuses the recording, or ends it with an error. No method may communicate or change a value of the job.
    """

    # Names.

    def wrapped_child(self, module: nn.Module) -> str | None:
        """If the module is a wrapper, the label of the child that takes its name."""
        return None

    def labels(self, module: nn.Module) -> Iterable[tuple[nn.Module, str]]:
        """Modules at or below its children that the whole model labels otherwise, as where a stage counts from 0."""
        return ()

    def is_mixed_in(self, kind: type) -> bool:
        """Whether the class is one that the framework put in front of a module's own."""
        return False

    def is_compiled(self, module: nn.Module, parent: nn.Module | None) -> bool:
        """Whether compiled code begins here, so that no hook runs on the module or below it."""
        return False

    def claims(self, modules: list[Named]) -> Iterable[Claim]:
        """The parameters that a wrapper has taken over from their modules."""
        return ()

    def check_parameter(self, name: str, tensor: Tensor) -> None:
        """Raises InputError for an unclaimed parameter that cannot be recorded."""

    # The mesh.

    axis_roles: Mapping[str, str] = MappingProxyType({})  # by the names that the framework's users give to axes

    def spec(self, tensor: Tensor) -> Any:
        """The framework's own description of a sharded weight. The next two methods get those of all adapters."""
        return None

    def groups(self, modules: list[Named], specs: Sequence[Any]) -> Iterable[Group]:
        return ()

    def device_meshes(self, specs: Sequence[Any]) -> Iterable[DeviceMesh]:
        """Their names label the axes, and their order numbers the ranks."""
        return ()

    def stage_of(self, module: nn.Module) -> int | None:
        """If the module is a stage of a pipeline, its place in the order of execution."""
        return None

    def joins_late(self, modules: list[Named]) -> bool:
        """Whether a trainer may yet start the process group."""
        return False

    def data_reduction(self, modules: list[Named]) -> str | None:
        """How the data ranks' gradients are combined: "avg" or "sum"."""
        return None

    # Weights, gradients and optimizer state.

    def layouts(self, parameter: Parameter, mesh: Mesh, declared: Layout | None) -> Layouts | None:
        """`declared` is what the user's placement function says of the weight."""
        return None

    def gradient(self, parameter: Parameter) -> Tensor | None:
        """The local gradient, where it is kept elsewhere than in `grad`."""
        return None

    def optimizer_state(self, optimizer: Optimizer, parameter: Parameter) -> Mapping[str, Any] | None:
        """The local state by slot, where it is kept elsewhere than in the optimizer's `state`."""
        return None

    def members(self, optimizer: Any) -> list[Optimizer] | None:
        """If it only steps other optimizers, those. An empty list is for an engine that reports its own updates."""
        return None

    def output_layout(self, module: nn.Module, output: Tensor, mesh: Mesh) -> tuple[Layout, int] | None:
        """Where a module's plain output lies over the tensor axes, and the dimension of its rows."""
        return None

    # Tensor types that know their own place.

    def local_tensor(self, tensor: Tensor) -> Tensor | None:
        return None

    def tensor_layout(self, tensor: Tensor, mesh: Mesh) -> Layout | None:
        return None

    def traced_layout(self, output: Tensor, mesh: Mesh) -> Layout | None:
        """Of a plain tensor that was computed from such a one."""
        return None

    def is_pending(self, tensor: Tensor) -> bool:
        """Whether its local value is still to be reduced."""
        return False

    # Precision.

    def policies(self, modules: list[Named], parameters: list[Parameter]) -> Mapping[str, Policy]:
        """By the parameter's name."""
        return {}

    def autocast(self, modules: list[Named]) -> str | None:
        """The short name of an autocast dtype that no hook may see."""
        return None

    def casts_buffers(self, modules: list[Named]) -> bool:
        """Whether the buffers will be cast once the first forward pass has begun."""
        return False

    def precision(self, computation: Computation) -> Mapping[str, Any]:
        """Further fields of the header's `precision`."""
        return {}

    # The step's events.

    def attach(self, events: Events, patches: Patches) -> None:
        """Makes the framework report to `events`. What goes through `patches` is undone when the recording ends."""

    def find_model(self, found: Callable[[nn.Module], None], patches: Patches) -> None:
        """For the launcher, if a trainer does not begin its step by calling the model: calls `found` just before."""

    def stages_beside(self, called: nn.Module) -> list[nn.Module] | None:
        """For the launcher: all of this rank's stages, if the module that was called first is one."""
        return None

    # Replay.

    def is_count(self, name: str) -> bool:
        """Whether the model's argument of this name is a count by which the loss is divided."""
        return False

    def recounts(self, name: str, inputs: Mapping[str, list[Tensor]]) -> list[int] | None:
        """That count for one rank's microbatches, under each convention in use, the usual one first."""
        return None

    def replay_hints(self, device: str) -> Mapping[str, Any]:
        """Further fields of the header's `replay`, which `replaying` will find there."""
        return {}

    def replaying(self, step: ReplayStep) -> AbstractContextManager[None]:
        """Sets the framework up for a replayed step, and restores the process afterwards."""
        return nullcontext()
