"""Which buffers a step records after its update."""

from collections.abc import Iterator

from torch import Tensor, nn

from ..model.modules import Named, batch_norms, join

_SMALL = 1 << 16  # elements


class BufferWatch:
    """Those that a checkpoint holds: the small ones, and the others if they were changed.

    With `own_rows_meant`, batch normalisation's are left out, as they are of each rank's own rows on purpose.
    """

    def __init__(self, modules: list[Named], own_rows_meant: bool) -> None:
        apart = set(batch_norms(modules)) if own_rows_meant else set()
        self._modules = [named for named in modules if named.name not in apart]
        self._before = {name: (id(buffer), buffer._version) for name, buffer in self._saved()}

    def updated(self) -> Iterator[tuple[str, Tensor]]:
        for name, buffer in self._saved():
            if buffer.numel() <= _SMALL or self._before.get(name) != (id(buffer), buffer._version):
                yield name, buffer

    def _saved(self) -> Iterator[tuple[str, Tensor]]:
        seen: set[int] = set()
        for named in self._modules:
            module: nn.Module = named.module
            for label, buffer in module._buffers.items():
                if buffer is not None and label not in module._non_persistent_buffers_set and id(buffer) not in seen:
                    seen.add(id(buffer))
                    if not buffer.is_inference():  # which nothing can change
                        yield join(named.name, label), buffer
