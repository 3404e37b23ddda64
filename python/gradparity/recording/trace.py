"""Lists the collectives that this rank calls."""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..capture.precision import PRECISIONS
from ..model.mesh import Mesh
from ..model.parameters import Parameter
from ..model.tensors import byte_range
from ..registry import active
from .lifecycle import LifeCycle, Phase
from .lines import user_line, user_lines
from .operators import Observer
from .replay_support import ReplaySupport

# Functional collectives and the process groups' own methods all end in one of these. For each: its name in the
# trace, and the argument that is the local input, unless ranks may pass different amounts.
_OPERATORS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs"),
    "allgather_": ("all_gather", None),
    "_allgather_base_": ("all_gather", "input_tensor"),
    "allgather_coalesced_": ("all_gather", "input_list"),
    "allgather_into_tensor_coalesced_": ("all_gather", "inputs"),
    "broadcast_": ("broadcast", "tensors"),
    "alltoall_": ("all_to_all", None),
    "alltoall_base_": ("all_to_all", None),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("barrier", None),
    "reduce_": ("other", "tensors"),
    "gather_": ("other", None),
    "gather_into_tensor_": ("other", None),
    "scatter_": ("other", None),
}
# With the argument that names the other end, by its index in the group.
_TRANSFERS = {"send": ("send", "dst"), "recv_": ("receive", "src"), "recv_any_source_": ("receive", None)}
MOST_SCALARS = 16  # elements; a sum of no more is of losses or counts
_REDUCTIONS = {"SUM": "sum", "PREMUL_SUM": "sum", "AVG": "avg", "MAX": "max", "MIN": "min"}


_OnCall = Callable[[dict[str, Any], dist.ProcessGroup, list[Tensor]], None]


def _observers(on_call: _OnCall) -> dict[str, Observer]:
    loop = threading.current_thread()

    def observe(op: str, source: str | None, other_end: str | None, arguments: dict[str, Any]) -> None:
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        if group.size() == 1:
            return
        call: dict[str, Any] = {"op": op}
        if hasattr(arguments.get("reduce_op"), "op"):  # older releases do not tell which reduction it is
            kind = dist.ReduceOp.RedOpType(arguments["reduce_op"].op()).name
            if kind in _REDUCTIONS:
                call["reduce"] = _REDUCTIONS[kind]
        tensors = list(_flatten(arguments[source])) if source else []
        if tensors:
            dtype = tensors[0].dtype
            call["dtype"] = PRECISIONS.get(dtype, str(dtype).removeprefix("torch."))
            call["elements"] = sum(tensor.numel() for tensor in tensors)
        # A thread that saves or loads in the background keeps no pace with the steps, so each rank may see its call
        # in another one. But a large reduction may be of gradients, and a transfer's other end may be in a loop.
        counts = op in ("send", "receive") or (_reduces(call) and call.get("elements", 0) > MOST_SCALARS)
        if not counts and _is_in_the_background(loop):
            return
        if other_end is not None:
            call["peer"] = dist.get_global_rank(group, arguments[other_end])
        if line := user_line():
            call["at"] = line
        on_call(call, group, tensors)

    transfers = {name: partial(observe, op, "tensors", peer) for name, (op, peer) in _TRANSFERS.items()}
    return {**transfers, **{name: partial(observe, op, source, None) for name, (op, source) in _OPERATORS.items()}}


class EarlyCalls:
    """Those between one step's update and the next one's forward pass, at which the mesh may first be known."""

    def __init__(self) -> None:
        self.calls: list[tuple[dict[str, Any], dist.ProcessGroup]] = []

    def observers(self) -> dict[str, Observer]:
        return _observers(lambda call, group, _: self.calls.append((call, group)))


class CollectiveTrace:
    """`on_gradients` is called before a collective that works on the gradients' own storage."""

    def __init__(
        self, life: LifeCycle, mesh: Mesh, parameters: list[Parameter], on_gradients: Callable[[], None]
    ) -> None:
        self.after_model = False  # a forward pass has returned, so what follows is the loss's
        self.backward_line = ""  # for the calls that autograd makes on a thread of its own
        self.calls: list[dict[str, Any]] = []
        self.model_reads_other_rows = False  # or may: its own code calls a collective over a data axis
        self.is_open = True  # transfers may have come before it began
        self.may_follow_unseen_calls = False
        self.clip_scalar: Tensor | None = None  # where the last one-element all-reduce of a clip leaves its result
        self._life, self._mesh, self._parameters, self._on_gradients = life, mesh, parameters, on_gradients
        self._by_unit: dict[int, list[str]] = {}
        for parameter in parameters:
            if parameter.unit is not None and parameter.tensor.requires_grad:
                self._by_unit.setdefault(id(parameter.unit), []).append(f"grad/{parameter.name}")
        self._carried: list[str] | None = None
        self._before_update = 0  # calls
        self._scattered: dict[str, list[str]] = {}  # the axes over which a backward hook has reduced a gradient's copy
        self._reduced: set[tuple[str, str, int | None]] = set()

    def observers(self) -> dict[str, Observer]:
        return _observers(self._add)

    def adopt(self, early: "EarlyCalls") -> None:
        self.calls += [self._placed(call, group) | {"phase": "before"} for call, group in early.calls]

    @contextmanager
    def carrying(self, units: list[Any]) -> Iterator[None]:
        """For a wrapper that reduces a copy of the gradients, and so has to tell whose they are."""
        self._carried = [key for unit in units for key in self._by_unit.get(id(unit), ())]
        try:
            yield
        finally:
            self._carried = None

    def begin_update(self) -> None:
        self._before_update = len(self.calls)

    def has_shared_in_update(self) -> bool:
        """Whether the optimizer has exchanged more than a few numbers over a data axis."""
        calls = self._over_data(self.calls[self._before_update :])
        return bool(self._scattered) or any(call.get("elements", 0) > MOST_SCALARS for call in calls)

    def axes_reduced_late(self, parameters: list[Parameter]) -> list[str]:
        """Those over which an optimizer has just reduced as much as these gradients, where nothing had before."""
        if parameters and all(parameter.name in self._scattered for parameter in parameters):
            return self._scattered[parameters[0].name]
        elements = sum(parameter.tensor.numel() for parameter in parameters)
        early, late = (
            [call for call in self._over_data(calls) if _reduces(call) and call["phase"] in phases]
            for calls, phases in ((self.calls, ("backward", "sync")), (self.calls[self._before_update :], ("update",)))
        )
        before, now = (sum(call["elements"] for call in calls) for calls in (early, late))
        return max(late, key=lambda call: call["elements"])["axes"] if before < elements <= now else []

    def _over_data(self, calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [call for call in calls if call["axes"] and set(call["axes"]) <= set(self._mesh.names("data"))]

    def _placed(self, call: dict[str, Any], group: dist.ProcessGroup) -> dict[str, Any]:
        if "peer" in call:
            return call | {"axes": self._mesh.axes_to(call["peer"])}
        axes = self._mesh.axes_of(group)
        return call | ({"axes": axes} if axes or call["op"] == "receive" else {"axes": [], "group": group.size()})

    def _add(self, call: dict[str, Any], group: dist.ProcessGroup, tensors: list[Tensor]) -> None:
        phase = self._life.phase
        call = self._placed(call, group)
        call["phase"] = "loss" if phase is Phase.FORWARD and self.after_model else self._life.trace_phase
        if self.may_follow_unseen_calls and call["op"] == "broadcast" and phase is Phase.FORWARD and _is_a_wrappers():
            return  # another rank may have shared its buffers in an evaluation, before any recording
        if call["phase"] == "forward" and not set(call["axes"]).isdisjoint(self._mesh.names("data")):
            self.model_reads_other_rows = self.model_reads_other_rows or not _is_a_wrappers()
        if phase is Phase.BACKWARD and self.backward_line and ("at" not in call or _is_in_a_device_thread()):
            call["at"] = self.backward_line
        if self._life.microbatch is not None:
            call["microbatch"] = self._life.microbatch
        if phase is Phase.CLIP and call["op"] == "all_reduce" and call["elements"] == 1:
            self.clip_scalar = tensors[0]
        if phase is Phase.BACKWARD and call["op"] == "reduce_scatter" and self._over_data([call]):
            own = (p for p in self._parameters if p.unit is None and byte_range(p.tensor.grad))
            spans = list(map(byte_range, tensors))
            self._scattered |= {p.name: call["axes"] for p in own if byte_range(p.tensor.grad) in spans}
        if keys := self._keys(call["op"], call["axes"], tensors):
            call["keys"] = keys
        self.calls.append(call)

    def _keys(self, op: str, axes: list[str], tensors: list[Tensor]) -> list[str]:
        if self._carried is not None:
            # A module that ran twice is reduced twice on purpose, each time with another share of its gradient.
            marks = {(key, axis, self._life.microbatch) for key in self._carried for axis in axes}
            again = {key for key, _, _ in marks & self._reduced}
            self._reduced |= marks
            return [key for key in self._carried if key not in again]
        # Only a reduction in place changes a gradient, and so only that can be one too many.
        if op != "all_reduce" or self._life.phase is Phase.FORWARD:
            return []
        buffers = [buffer for tensor in tensors if (buffer := byte_range(tensor))]
        inside: dict[str, range] = {}
        touched = False
        for parameter in self._parameters:
            if parameter.unit is not None and self._life.phase is Phase.BACKWARD:
                continue
            held = byte_range(parameter.raw_gradient())
            overlaps = [buffer for buffer in buffers if held.start < buffer.stop and buffer.start < held.stop and held]
            touched = touched or bool(overlaps)
            if any(buffer.start <= held.start and held.stop <= buffer.stop for buffer in overlaps):
                inside[f"grad/{parameter.name}"] = held
        if touched:
            self._on_gradients()
        return _sole_occupants(inside)


def _reduces(call: dict[str, Any]) -> bool:
    return "reduce" in call or call["op"] in ("all_reduce", "reduce_scatter")


def _is_in_the_background(loop: threading.Thread) -> bool:
    """In a thread that Python started, unlike those of autograd and of a back end's callbacks."""
    thread = threading.current_thread()
    return thread not in (loop, threading.main_thread()) and not isinstance(thread, threading._DummyThread)


def _is_in_a_device_thread() -> bool:
    """Autograd's, on whose stack the user has no line but in a hook."""
    return not user_lines() and threading.current_thread() is not threading.main_thread()


def _is_a_wrappers() -> bool:
    """Whether a wrapper's code is nearer on the stack than any module's `forward`."""
    packages = tuple(package for adapter in active(ReplaySupport) for package in adapter.packages)
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith(packages):
            return True
        if frame.f_code.co_name in ("forward", "_call_impl"):
            break
    return False


def _sole_occupants(ranges: dict[str, range]) -> list[str]:
    """A gradient may still point into a bucket that has been refilled since. Where two do, memory tells nothing."""
    shared: set[str] = set()
    furthest = None
    for key in sorted(ranges, key=lambda key: ranges[key].start):
        if furthest is not None and ranges[key].start < ranges[furthest].stop:
            shared |= {key, furthest}
        if furthest is None or ranges[key].stop > ranges[furthest].stop:
            furthest = key
    return [key for key in ranges if key not in shared]


def _flatten(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    else:
        for item in value:
            yield from _flatten(item)
