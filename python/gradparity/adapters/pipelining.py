"""`torch.distributed.pipelining`, and whatever runs its schedules."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn

from ..errors import InputError
from ..model.mesh import Evidence, Group
from ..model.modules import Named, instances_of
from ..model.stages import as_one_model
from ..patching import Patches
from ..recording.events import Events
from ..recording.losses import backward_root, root_tensor
from .interface import Adapter

_stages: Any = sys.modules["torch.distributed.pipelining.stage"]
_Schedule: Any = sys.modules["torch.distributed.pipelining.schedules"]._PipelineSchedule
# Every step of every schedule begins with this. The first time, it runs the stages to learn their shapes.
_PREPARE = "_initialize_pp_stages"
_IS_SUPPORTED = hasattr(_Schedule, _PREPARE)  # many jobs import the schedules and use none


class PipeliningAdapter(Adapter):
    def __init__(self) -> None:
        self._found: WeakKeyDictionary[nn.Module, tuple[int, list[int]]] = WeakKeyDictionary()  # index, and ranks

    def groups(self, modules: list[Named], specs: Sequence[Any]) -> Iterator[Group]:
        if not any(named.module in self._found for named in modules):
            self._learn(instances_of(_stages._PipelineStageBase))  # a module does not know its stage
        for named in (named for named in modules if named.module in self._found):
            if not _IS_SUPPORTED:
                raise InputError(f"a pipeline's schedule needs PyTorch 2.12 or later, and this is {torch.__version__}")
            yield Group(self._found[named.module][1], "pp", "pipeline", Evidence.CUT)

    def stage_of(self, module: nn.Module) -> int | None:
        return self._found[module][0] if module in self._found else None

    def find_model(self, found: Callable[[nn.Module], None], patches: Patches) -> None:
        def prepare(original: Callable[..., Any], schedule: Any, stages: list[Any], *args: Any, **kwargs: Any) -> Any:
            if not schedule._has_backward:
                return original(schedule, stages, *args, **kwargs)
            self._learn(stages)
            found(as_one_model([stage.submod for stage in stages]))
            return getattr(schedule, _PREPARE)(stages, *args, **kwargs)  # as the recording has now patched it

        if _IS_SUPPORTED:
            patches.wrap(_Schedule, _PREPARE, prepare)

    def attach(self, events: Events, patches: Patches) -> None:
        if not _IS_SUPPORTED:
            return
        microbatches: dict[int, int | None] = {}  # by what the first half of a backward pass leaves for the second

        def prepare(original: Callable[..., Any], schedule: Any, stages: list[Any], *args: Any, **kwargs: Any) -> Any:
            with events.unrecorded():
                ready = original(schedule, stages, *args, **kwargs)
            if schedule._has_backward:
                self._learn(stages)
                events.begin_schedule()
            return ready

        def evaluate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with events.unrecorded():
                return original(*args, **kwargs)

        def inputs_half(original: Callable[..., Any], outputs: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
            with events.backward(lambda: backward_root(outputs, weights), root_tensor(outputs, weights)):
                gradients, left = original(outputs, weights, *args, **kwargs)
                microbatches[id(left)] = events.microbatch
            return gradients, left

        def weights_half(original: Callable[..., Any], weights: Any, left: Any, *args: Any, **kwargs: Any) -> Any:
            with events.weights_backward(microbatches.pop(id(left), None)):
                return original(weights, left, *args, **kwargs)

        def scale(original: Callable[..., None], stage: Any, grad_scale_factor: int) -> None:
            events.divided_afterwards(grad_scale_factor)
            original(stage, grad_scale_factor)

        patches.wrap(_stages._PipelineStageBase, "scale_grads", scale)
        patches.wrap(_Schedule, _PREPARE, prepare)
        patches.wrap(_Schedule, "eval", evaluate)
        patches.wrap(_stages, "stage_backward_input", inputs_half)
        patches.wrap(_stages, "stage_backward_weight", weights_half)

    def _learn(self, stages: list[Any]) -> None:
        for stage in stages:
            ranks = dist.get_process_group_ranks(stage.group or dist.distributed_c10d._get_default_group())
            self._found[stage.submod] = (stage.stage_index, sorted(ranks))
