"""The pin `optimizer`: its state, such as Adam's moments, where a recording does not begin with the first step."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..capture.reader import RankFile, assemble, keys_of
from ..model.optimizers import among, held_tensors, state_of
from ..model.parameters import Parameter
from ..model.tensors import UnreadableError
from .pin import Pin, PinnedRun
from .tensor_files import Keyed, TensorsOut, moved, read_step, restore_shards


class SaveOptimizer(Pin):
    def __init__(self, run: PinnedRun, folder: Path) -> None:
        super().__init__(run)
        self._folder = folder / "optimizer"
        self._saved: TensorsOut | None = None

    def before_update(self, optimizer: Optimizer) -> None:
        run = self.run
        if run.index == run.start > 0:
            self._saved = self._saved or TensorsOut(self._folder, run.index, run.session.mesh)
            self._saved.add(_state(optimizer, run.session.parameters))

    def finish(self) -> None:
        if self._saved:
            self._saved.publish()


class RestoreOptimizer(Pin):
    def __init__(self, run: PinnedRun, folder: Path) -> None:
        super().__init__(run)
        self._folder = folder / "optimizer"

    def before_update(self, optimizer: Optimizer) -> None:
        if restore_shards(read_step(self._folder, self.run.index), _state(optimizer, self.run.session.parameters)):
            self.run.restored("optimizer")


def restore_from_capture(optimizer: Optimizer, parameters: list[Parameter], files: list[RankFile]) -> None:
    """Into an optimizer that has not stepped yet, and so has no state to copy into."""
    slots: dict[str, list[str]] = {}
    for key in keys_of(files, "state"):
        name, _, slot = key.rpartition("/")
        slots.setdefault(name, []).append(slot)
    for group in optimizer.param_groups:
        for parameter in among(parameters, group["params"]):
            for slot in slots.get(parameter.name, ()):
                key = f"state/{parameter.name}/{slot}"
                optimizer.state[parameter.tensor][slot] = _captured_slot(files, key, parameter.tensor, group)


def _state(optimizer: Optimizer, parameters: list[Parameter]) -> Keyed:
    for parameter in among(parameters, held_tensors(optimizer)):
        for slot, values, number in state_of(optimizer, parameter):
            try:
                if values is not None and not number:
                    yield f"state/{parameter.name}/{slot}", parameter.state(values)
            except UnreadableError:
                continue


def _captured_slot(files: list[RankFile], key: str, tensor: Tensor, group: Mapping[str, Any]) -> Tensor | float:
    values = assemble(files, key)
    if any(entry.get("number") for file in files for entry in file.entries.get(key, ())):
        return values.item()
    if key.endswith("/step"):
        return values.to(tensor.device if group.get("fused") or group.get("capturable") else "cpu")
    return moved(values, tensor.device, tensor.dtype if tensor.element_size() > values.element_size() else None)
