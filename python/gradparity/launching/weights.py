"""Hands a step's weights from the candidate to the reference, in the files of a small capture."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..capture.files import file_name, list_files
from ..capture.reader import RankFile, assemble
from ..capture.writer import StepFile
from ..model.modules import join
from ..model.optimizers import among, held_tensors, state_of
from ..model.tensors import Part, UnreadableError, as_real, on_host, part_of
from ..recording.session import Session

Keyed = Iterator[tuple[str, Part]]


def saved_buffers(session: Session) -> Keyed:
    """Those that a checkpoint holds. The reference makes the others itself, so a fault in them still shows."""
    for named in session.modules:
        for label, buffer in named.module._buffers.items():
            if buffer is not None and label not in named.module._non_persistent_buffers_set and not buffer.is_sparse:
                yield f"buffer/{join(named.name, label)}", part_of(buffer, session.mesh)


def optimizer_state(session: Session, optimizer: Optimizer) -> Keyed:
    for parameter in among(session.parameters, held_tensors(optimizer)):
        for slot, values, number in state_of(optimizer, parameter):
            try:
                if values is not None and not number:
                    yield f"state/{parameter.name}/{slot}", parameter.state(values)
            except UnreadableError:
                continue


class WeightsOut:
    def __init__(self, folder: Path, step: int, session: Session) -> None:
        self._step, self._mesh = step, session.mesh
        self._file = StepFile(folder / file_name(step, session.mesh.rank), 1 << 20)

    def add(self, parts: Keyed) -> None:
        for key, part in parts:
            part = as_real(part)
            replica = key.startswith(("param", "buffer")) and part.layout.is_whole and not self._mesh.is_first_holder()
            if part.values.numel() and key not in self._file and not replica:
                values = on_host(part.values)
                for index, place in part.layout.blocks():
                    self._file.add(key, values[index].contiguous(), place)

    def publish(self) -> None:
        self._file.publish({"step": self._step, "rank": self._mesh.rank})


class WeightsIn:
    def __init__(self, folder: Path, step: int) -> None:
        self._files = [RankFile.open(path) for (own, _), path in sorted(list_files(folder).items()) if own == step]

    def __bool__(self) -> bool:
        return bool(self._files)

    def load(self, parts: Keyed) -> int:
        """Returns how many had a counterpart. One that has none, or of another shape, is left for the judge to name."""
        loaded = 0
        for key, part in parts:
            part = as_real(part)
            entry = next((file.entries[key][0] for file in self._files if key in file.entries), None)
            if entry is not None and tuple(entry["shape"]) == part.layout.shape:
                loaded += 1
                values = _cut(assemble(self._files, key), part).to(part.values)
                if not torch.equal(values, part.values):
                    part.values.copy_(values)
        return loaded


def _cut(whole: Tensor, part: Part) -> Tensor:
    for dim, spans in enumerate(part.layout.spans):
        pieces = [whole.narrow(dim, span.start, len(span)) for span in spans or (range(0),)]
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
    return whole if part.layout.flat is None else whole.reshape(-1)[part.layout.flat :][: part.values.numel()]
