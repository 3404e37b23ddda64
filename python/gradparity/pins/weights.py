"""The pin `weights`: the parameters and buffers with which a step begins."""

from pathlib import Path

import torch
from torch import nn

from ..capture.reader import RankFile, assemble, keys_of
from ..errors import InputError
from ..model.modules import join, walk
from ..model.parameters import find_buffers, find_parameters
from ..model.tensors import part_of
from ..recording.session import Session
from .pin import Pin, PinnedRun
from .tensor_files import Keyed, TensorsOut, moved, read_step, restore_shards


class SaveWeights(Pin):
    def __init__(self, run: PinnedRun, folder: Path) -> None:
        super().__init__(run)
        self._folder = folder / "weights"

    def begin_step(self) -> None:
        run, session = self.run, self.run.session
        # Each step then starts from the same weights, unless they are too large to keep more than once.
        if run.is_recorded and (run.index == run.start or not session.options.sketch):
            saved = TensorsOut(self._folder, run.index, session.mesh)
            saved.add((f"param/{parameter.name}", parameter.value()) for parameter in session.parameters)
            saved.add(_saved_buffers(session))
            saved.publish()


class RestoreWeights(Pin):
    def __init__(self, run: PinnedRun, folder: Path) -> None:
        super().__init__(run)
        self._folder = folder / "weights"

    def begin_step(self) -> None:
        session = self.run.session
        if files := read_step(self._folder, self.run.index):
            self.run.restored("weights")
            if not restore_shards(
                files, ((f"param/{p.name}", part) for p in session.parameters for part in p.copies())
            ):
                self.run.caveat("weights", "its model has none of the job's parameters under their names")
            restore_shards(files, _saved_buffers(session))


def restore_from_capture(model: nn.Module, files: list[RankFile], dtype: torch.dtype | None) -> None:
    """Into an unsharded model, whose parameters take `dtype`, or else the capture's. All must be there."""
    modules = walk(model)
    folder = files[0].path.parent
    parameters = {parameter.name: parameter.tensor for parameter in find_parameters(modules)}
    captured = keys_of(files, "param")
    if missing := [name for name in parameters if name not in captured]:
        example = f"its parameters are named like {captured[0]}" if captured else "record with param/* included"
        raise InputError(f"{folder} lacks param/{missing[0]}, which the model has; {example}")
    buffers = set(keys_of(files, "buffer"))
    for kind, tensors in (("param", parameters), ("buffer", find_buffers(modules))):
        for name, tensor in tensors.items():
            values = tensor.data
            if kind == "param" or name in buffers:
                values = assemble(files, f"{kind}/{name}")
                values = torch.view_as_complex(values) if tensor.is_complex() else values
            if values.shape != tensor.shape:
                shapes = f"{list(values.shape)}, but the model's has {list(tensor.shape)}"
                raise InputError(f"{folder}: {kind}/{name} has the shape {shapes}")
            # A buffer keeps the model's dtype, so that a cast in the candidate still shows.
            tensor.data = moved(values, tensor.device, dtype or (tensor.dtype if kind == "buffer" else None))


def _saved_buffers(session: Session) -> Keyed:
    """Those that a checkpoint holds. The reference makes the others itself, so a fault in them still shows."""
    for named in session.modules:
        for label, buffer in named.module._buffers.items():
            if buffer is not None and label not in named.module._non_persistent_buffers_set and not buffer.is_sparse:
                yield f"buffer/{join(named.name, label)}", part_of(buffer, session.mesh)
