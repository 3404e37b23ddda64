"""Pools an output's positions onto a few, so that it has one shape however its batch was padded."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..capture.layout import Layout
from ..model.mesh import Mesh
from ..model.tensors import Part, local_of, readable

_COLUMNS = 16


@dataclass(frozen=True)
class Positions:
    """`real` marks what is no padding, as [rows, length]; without it, all of any length counts."""

    real: Tensor | None
    starts: Sequence[int] = ()  # of each row's own positions
    numbers: Sequence[int] | None = None  # that those have in the whole row, where a context axis cuts it

    @staticmethod
    def of(inputs: dict[str, Tensor], rows: int | None, spans: list[range] | None, always: bool) -> "Positions | None":
        """None if there are no tokens, or if nothing tells them from padding and pooling is not wanted `always`."""
        tables = {name: local_of(t) for name, t in inputs.items() if t.ndim == 2 and not t.is_nested and len(t) == rows}
        shape = next((table.shape for table in tables.values() if not table.is_floating_point()), None)
        masks = [table for name, table in tables.items() if name.endswith("attention_mask") and table.shape == shape]
        if shape is None or not (masks or always):
            return None
        real = masks[0].cpu() != 0 if masks else torch.ones(shape, dtype=torch.bool, device="cpu")
        for row, span in zip(real, spans or (), strict=False):
            row[: span.start] = row[span.stop :] = False
        return Positions(real, [span.start for span in spans or ()])

    def fits(self, layout: Layout) -> bool:
        length = self.real.shape[1] if self.real is not None else len(self.numbers) if self.numbers else None
        return len(layout.shape) == 3 and layout.flat is None and length in (None, layout.shape[1])

    def pool(self, part: Part, mesh: Mesh) -> Part:
        """A [rows, length, features] that `fits` becomes [rows, 1, 16, features], unlike any module's own output."""
        layout = part.layout
        axes = mesh.names("context") + (mesh.names("tensor") if layout.extent[1] != layout.shape[1] else [])
        values = readable(part.values)
        own = [position for span in layout.spans[1] for position in span]
        held = self._columns(len(values), layout.shape[1])[:, own].to(values.device)
        wide = torch.promote_types(values.dtype, torch.float32)
        sums = values.new_zeros((len(values), _COLUMNS + 1, values.shape[2]), dtype=wide)
        for row, columns, terms in zip(sums, held, values, strict=True):
            row.index_add_(0, columns, terms.to(wide))
        pooled = sums[:, None, :_COLUMNS].to(wide if values.dtype == torch.float16 else values.dtype)
        spans = (layout.spans[0], (range(1),), (range(_COLUMNS),), layout.spans[2])
        partial = {**layout.partial, **dict.fromkeys(axes, "sum")}
        return Part(pooled, Layout((layout.shape[0], 1, _COLUMNS, layout.shape[2]), spans, partial=partial))

    def _columns(self, rows: int, length: int) -> Tensor:
        """Where each position is added; _COLUMNS for padding."""
        real = torch.ones(rows, length, dtype=torch.bool, device="cpu") if self.real is None else self.real
        numbers = real.cumsum(1) - 1
        if self.numbers is not None:  # a rank cannot count the padding that others have
            starts = torch.tensor(list(self.starts) or [0], device="cpu")[:, None]
            own = (torch.arange(length, device="cpu") - starts).clamp(0, len(self.numbers) - 1)
            numbers = torch.tensor(self.numbers, device="cpu")[own].expand_as(real)
        return (numbers % _COLUMNS).masked_fill(~real, _COLUMNS)
