"""Puts a step's tensors into its file, whole or as sketches, and keeps account of those that are left out."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from ..capture.layout import Layout
from ..capture.sketch import KINDS_WITH_ROWS, fold_blocks, is_for_sketching
from ..capture.writer import StepFile
from ..model.parameters import Parameter
from ..model.tensors import Part, UnreadableError, as_real, on_host, readable
from .options import Options

_HEADER_ROOM = 1 << 14
_KEY_ROOM = 160  # for one key's entry and table row, beside the name
_KEYS_PER_PARAMETER = 10  # with the optimizer's state and the trace
_CONTRIBUTIONS_ROOM = 1 << 13  # for one parameter's, at most


class Store:
    def __init__(self, path: Path, parameters: list[Parameter], options: Options) -> None:
        self._options = options
        self.left_out: dict[str, str] = {}  # why, by key
        self.offered: set[str] = set()  # every key that the step produced, wanted or not
        self.file = StepFile(path, 0 if options.sketch else _header_room(parameters))

    def wants(self, key: str) -> bool:
        self.offered.add(key)
        return self._options.wants(key)

    def put(self, key: str, read: Part | Callable[[], Part], fields: dict[str, Any] | None = None) -> None:
        if self.wants(key):
            try:
                self.add(key, as_real(read if isinstance(read, Part) else read()), fields or {})
            except UnreadableError as error:
                self.left_out[key] = str(error)

    def put_whole(self, key: str, values: Tensor, fields: dict[str, Any]) -> None:
        self.put(key, Part(values, Layout.whole(values.shape)), fields)

    def add(self, key: str, part: Part, fields: dict[str, Any], absent: bool = False) -> None:
        """Without asking whether the key is wanted."""
        self.offered.add(key)
        for new, piece in self._options.reshaping.parts([(key, part)]):
            self._add(new, piece, fields, absent)

    def drop(self, key: str) -> None:
        for each in self._options.reshaping.keys(key):
            self.file.drop(each)

    def _add(self, key: str, part: Part, fields: dict[str, Any], absent: bool) -> None:
        kind = key.partition("/")[0]
        row_dim = fields.get("row_dim", 0) if kind in KINDS_WITH_ROWS else None
        if self._options.sketch and not absent and is_for_sketching(kind, part.layout, row_dim):
            # An update is the small difference of two of these.
            wide = self._options.is_pinned and kind in ("param", "updated")
            blocks = list(fold_blocks(readable(part.values), part.layout, row_dim, wide))
            self.file.expect(key)
            for folded in blocks:
                self.file.add_sketch(key, folded._replace(fields={**folded.fields, **fields}))
            return
        values = None if absent else on_host(part.values)
        self.file.expect(key)
        if part.values.numel() == 0 and not part.layout.is_whole:
            return
        for index, place in part.layout.blocks():
            self.file.add(key, None if values is None else values[index].contiguous(), place | fields)


def _header_room(parameters: list[Parameter]) -> int:
    room = _HEADER_ROOM + _KEYS_PER_PARAMETER * sum(_KEY_ROOM + 2 * len(p.name) for p in parameters)
    # Room saves copying the data, which is worth it only where there is much.
    return room + min(_CONTRIBUTIONS_ROOM * len(parameters), sum(p.value().values.nbytes for p in parameters) // 64)
