"""The pin `optimizer`: its state, such as Adam's moments, where a recording does not begin with the first step."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..capture.reader import RankFile, assemble, keys_of
from ..model.optimizers import among, held_tensors, state_of
from ..model.parameters import Parameter
from ..model.tensors import UnreadableError
from .pin import FolderPin
from .tensor_files import Keyed, TensorsOut, moved, read_step, restore_shards


class SaveOptimizer(FolderPin):
    _saved: TensorsOut | None = None

    def before_update(self, optimizer: Optimizer) -> None:
        run = self.run
        if run.index == run.start > 0:
            self._saved = self._saved or TensorsOut(self._folder, run.index, run.session.mesh)
            self._saved.add(_state(optimizer, run.session.parameters))

    def finish(self) -> None:
        if self._saved:
            self._saved.publish()


class RestoreOptimizer(FolderPin):
    def before_update(self, optimizer: Optimizer) -> None:
        run, parameters = self.run, self.run.session.parameters
        files = read_step(self._folder, run.index) if run.index == run.start else []
        if not optimizer.state:
            _create_state(optimizer, parameters, files)
        if files and restore_shards(files, run.session.options.reshaping.parts(_state(optimizer, parameters))):
            self.run.restored("optimizer")


def _create_state(optimizer: Optimizer, parameters: list[Parameter], files: list[RankFile]) -> None:
    """For an unsharded optimizer that has not stepped yet, and so has no state to copy into."""
    slots: dict[str, list[str]] = {}
    for key in keys_of(files, "state"):
        name, _, slot = key.rpartition("/")
        slots.setdefault(name, []).append(slot)
    plain = {id(p.tensor): p.name for p in parameters if p.unit is None and p.spec is None}
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            for slot in slots.get(name := plain.get(id(tensor), ""), ()):
                optimizer.state[tensor][slot] = _captured_slot(files, f"state/{name}/{slot}", tensor, group)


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
