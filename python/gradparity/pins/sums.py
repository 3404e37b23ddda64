"""The pin `sums`: the outputs that a tensor axis adds up from its ranks' parts, in 16 bits.

They are where such a job first rounds otherwise than one device, and every later layer would magnify that. So the
reference goes on from the job's values, in each row that is its own but for those roundings.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from ..model.modules import Named
from ..model.tensors import local_of
from ..patching import Patches
from ..recording.calls import Invocation
from ..recording.hooks import module_hook
from ..recording.step import Step
from .pin import FolderPin, PinnedRun
from .tensor_files import has_room

_NARROW = (torch.bfloat16, torch.float16)
_ROUNDINGS = 3  # by which a row may differ. Its parts' roundings and their sum's come to about one.
_MOST_ROWS = 0.75

Sums = dict[str, list[Tensor]]  # by the module, for each of its calls


class SaveSums(FolderPin):
    """A sum belongs to the first module that returns after it."""

    def __init__(self, run: PinnedRun, folder: Path) -> None:
        super().__init__(run, folder)
        self._patches = Patches()
        self._sums: Sums = defaultdict(list)
        self._seen = self._number = 0  # of the step's collectives, and of its microbatches

    def begin_step(self) -> None:
        self._sums.clear()
        self._number = 0

    def before_model(self, invocation: Invocation) -> None:
        session = self.run.session
        if session.step and session.mesh.size("tensor") > 1 and session.mesh.size("pipeline", "context") == 1:
            self._seen = len(session.step.trace.calls)
            _hook_outputs(session.modules, session.guarded(self._keep), self._patches)

    def end_forward(self, step: Step) -> None:
        self._patches.remove()

    def end_backward(self) -> None:
        mesh, size = self.run.session.mesh, sum(each.nbytes for outputs in self._sums.values() for each in outputs)
        if size and has_room(self._folder, size * mesh.world_size):
            torch.save(dict(self._sums), _path(self._folder, self.run.index, mesh.rank, self._number))
        self._sums.clear()
        self._number += 1

    def _keep(self, name: str, output: Tensor) -> None:
        step = self.run.session.step
        assert step is not None
        calls, self._seen = step.trace.calls[self._seen :], len(step.trace.calls)
        sums = {call["op"] for call in calls if call["axes"] and set(call["axes"]) <= set(step.mesh.names("tensor"))}
        if "reduce_scatter" in sums or ("all_reduce" in sums and step.mesh.index("tensor") == 0):
            self._sums[name].append(local_of(output).to("cpu", copy=True))


@dataclass(frozen=True)
class Refused:
    """A sum of the job's that is further from the reference's own than its roundings explain, in many rows."""

    name: str
    number: int  # among the module's calls
    own: Tensor
    distance: float


def row_distance(own: Tensor, other: Tensor) -> float:
    """The relative distance that most rows stay within."""
    apart, size = (vector_norm(each, dim=-1, dtype=torch.float32).flatten() for each in (other - own, own))
    return float((apart / size).nan_to_num().kthvalue(math.ceil(_MOST_ROWS * len(apart))).values)


class JobSums:
    """Gives the modules of one process the job's sums, in a checkpoint's second pass too."""

    def __init__(self, folder: Path, modules: list[Named]) -> None:
        self._folder, self._modules = folder, modules
        self._patches = Patches()
        self._by_rank: list[Sums] = []
        self._rows: dict[tuple[str, int], Tensor] = {}  # that were taken, by the module and its call in the job
        self._ahead: int | None = None  # in a pass that is repeated, the sums that are still to come
        self.refused: Refused | None = None  # the first
        self._in_its_place: list[Tensor] | None = None

    def take_those_of(self, step: int, ranks: Iterable[int], number: int) -> None:
        """Of the microbatch with that number."""
        self.stop()
        paths = (_path(self._folder, step, rank, number) for rank in ranks)
        self._by_rank = [torch.load(path, mmap=True) for path in paths if path.exists()]
        names = self._by_rank[0] if self._by_rank else {}
        _hook_outputs([named for named in self._modules if named.name in names], self._take, self._patches)

    @contextmanager
    def repeated(self, has_same_outputs: bool) -> Iterator[Callable[[], bool]]:
        """The pass in this block takes the same rows as the first did.

        Gives a function that tells whether the first had the job's values where this one now is: up to the last sum if
        it took every row, and after that if its outputs were the job's.
        """
        self._ahead = sum(map(len, self._by_rank[0].values())) if self._by_rank else 0
        took_all = 0 < self._ahead == sum(bool(rows.all()) for rows in self._rows.values())
        try:
            yield lambda: took_all and (has_same_outputs or bool(self._ahead))
        finally:
            self._ahead = None

    @contextmanager
    def all_taken(self) -> Iterator[list[Tensor]]:
        """The pass in this block takes every row. Gives a list that receives its own value of the refused sum."""
        self._in_its_place = []
        try:
            yield self._in_its_place
        finally:
            self._in_its_place = None

    def stop(self) -> None:
        self.refused = None
        self._patches.remove()
        self._rows.clear()

    def _take(self, name: str, output: Tensor) -> None:
        own = local_of(output).data  # so that autograd sees no change
        if type(own) is not Tensor or not own.is_contiguous() or not own.ndim:
            return
        parts = zip(*(sums[name] for sums in self._by_rank if name in sums), strict=False)
        calls = {number: whole for number, each in enumerate(parts) if (whole := _joined(each, own)) is not None}
        apart = {number: vector_norm(whole - own, dim=-1, dtype=torch.float32) for number, whole in calls.items()}
        if not apart:
            return
        number = min(apart, key=lambda number: float(apart[number].sum()))
        if self._in_its_place is not None:
            if self.refused and (self.refused.name, self.refused.number) == (name, number):
                self._in_its_place.append(own.clone())
            own.copy_(calls[number])
            return
        allowed = _ROUNDINGS * torch.finfo(own.dtype).eps / 2 * vector_norm(own, dim=-1, dtype=torch.float32)
        rows = apart[number] <= allowed
        if self._ahead is None and self.refused is None and int(rows.sum()) < _MOST_ROWS * rows.numel():
            self.refused = Refused(name, number, own.clone(), row_distance(own, calls[number]))
        if self._ahead is not None:
            rows, self._ahead = self._rows.get((name, number), rows), max(0, self._ahead - 1)
        self._rows[name, number] = rows
        own.copy_(calls[number].where(rows.unsqueeze(-1), own))


def _joined(parts: tuple[Tensor, ...], own: Tensor) -> Tensor | None:
    """Under sequence parallelism each rank has some positions of the sum."""
    if any((part.dtype, part.ndim) != (own.dtype, own.ndim) for part in parts):
        return None
    cut = {dim for part in parts for dim in range(own.ndim) if part.shape[dim] != own.shape[dim]}
    whole = torch.cat(parts, cut.pop()) if len(cut) == 1 else parts[0]
    return whole.to(own.device) if whole.shape == own.shape else None


def _hook_outputs(modules: list[Named], on_output: Callable[[str, Tensor], None], patches: Patches) -> None:
    def hook(name: str, _: nn.Module, __: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if isinstance(first, Tensor) and first.dtype in _NARROW and not first.is_nested:
            on_output(name, first)

    for named in (named for named in modules if named.name and not named.compiled):
        patches.hold(named.module.register_forward_hook(module_hook(partial(hook, named.name))))


def _path(folder: Path, step: int, rank: int, number: int) -> Path:
    return folder / f"step{step}.rank{rank}.{number}.sums"
