"""Which buffers a step records after its update."""

from collections.abc import Iterator

from torch import Tensor, nn

from ..model.modules import Named, batch_norms, join

_SMALL = 1 << 16  # elements


class BufferWatch:
    """Those that a checkpoint holds: the small ones, and the others if they were changed.

    With `per_rank_statistics`, batch normalisation's are left out, as they are of each rank's own rows on purpose.
    """

    def __init__(self, modules: list[Named], per_rank_statistics: bool) -> None:
        apart = set(batch_norms(modules)) if per_rank_statistics else set()
        self._modules = [named for named in modules if named.name not in apart]
        self._before = {name: _mark(buffer) for saved in (True, False) for name, buffer in self._find(saved)}

    def saved(self) -> Iterator[tuple[str, Tensor]]:
        return self._find(saved=True)

    def updated(self) -> Iterator[tuple[str, Tensor]]:
        for name, buffer in self.saved():
            if buffer.numel() <= _SMALL or self._before.get(name) != _mark(buffer):
                yield name, buffer

    def changed_unsaved(self) -> list[str]:
        """These may be caches, or a rank's own measures."""
        return [name for name, buffer in self._find(saved=False) if self._before.get(name) != _mark(buffer)]

    def _find(self, saved: bool) -> Iterator[tuple[str, Tensor]]:
        seen: set[int] = set()
        for named in self._modules:
            module: nn.Module = named.module
            for label, buffer in module._buffers.items():
                is_saved = label not in module._non_persistent_buffers_set
                if buffer is not None and is_saved == saved and id(buffer) not in seen:
                    seen.add(id(buffer))
                    if not buffer.is_inference():  # which nothing can change
                        yield join(named.name, label), buffer


def _mark(buffer: Tensor) -> tuple[int, int]:
    return id(buffer), buffer._version
