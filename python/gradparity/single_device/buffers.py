"""The buffers that a forward pass changes, while the microbatches of several ranks take turns on one model."""

import torch
from torch import Tensor

from ..model.modules import Named
from ..recording.buffers import BufferWatch

_LARGEST = 1 << 22  # elements; larger ones are frozen weights


class SharedBuffers:
    """Each rank's pass starts from the same values, as in the job."""

    def __init__(self, modules: list[Named]) -> None:
        self._watch = BufferWatch(modules, per_rank_statistics=True)
        self._start = _copies(self._watch)
        self._results: list[dict[str, Tensor]] = []

    def next_rank(self) -> None:
        self._results.append(_copies(self._watch))
        self._put(self._start)

    def join(self) -> bool:
        """Keeps what all ranks made alike, and adds up their other changes, as of counts. Returns whether it added."""
        first, *others = [*self._results, _copies(self._watch)]
        differing = [name for name in first if any(not first[name].equal(other[name]) for other in others)]
        for name in differing:
            start = self._start.get(name)
            if start is not None and start.dtype != torch.bool and all(o[name].shape == start.shape for o in others):
                first[name] += sum(other[name] - start for other in others)
        self._put(first)
        return bool(differing)

    def undo(self) -> None:
        self._put(self._start)

    def _put(self, values: dict[str, Tensor]) -> None:
        for name, buffer in self._watch.saved():
            if name in values and values[name].shape == buffer.shape and not values[name].equal(buffer):
                buffer.detach().copy_(values[name])


class LoopChanges:
    """The buffers that the loop changes outside the model. It does so from the one rank's data that it sees."""

    def __init__(self, modules: list[Named]) -> None:
        self.names: set[str] = set()
        self._watch = BufferWatch(modules, per_rank_statistics=True)
        self._before: dict[str, Tensor] = {}

    def loop_goes_on(self) -> None:
        self._before = _copies(self._watch)

    def loop_stops(self) -> None:
        now = _copies(self._watch) if self._before else {}
        self.names |= {name for name, values in self._before.items() if not values.equal(now.get(name, values))}
        self._before = {}


def _copies(watch: BufferWatch) -> dict[str, Tensor]:
    small = ((name, buffer) for name, buffer in watch.saved() if buffer.numel() <= _LARGEST)
    return {name: buffer.detach().clone() for name, buffer in small if buffer.layout == torch.strided}
