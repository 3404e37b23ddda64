"""Folds an output's positions onto a few, so that it has one shape however its batch was padded."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..capture.layout import Layout
from ..model.mesh import Mesh
from ..model.tensors import Part, UnreadableError, local_of, readable

_COLUMNS = 16


@dataclass(frozen=True)
class Positions:
    columns: Tensor  # [rows, length]: where each position is added; _COLUMNS for padding

    @staticmethod
    def of(inputs: dict[str, Tensor], rows: int | None, spans: list[range] | None, always: bool) -> "Positions | None":
        """None if there are no tokens, or if nothing tells them from padding and the fold is not wanted `always`."""
        tables = {name: local_of(t) for name, t in inputs.items() if t.ndim == 2 and not t.is_nested and len(t) == rows}
        shape = next((table.shape for table in tables.values() if not table.is_floating_point()), None)
        masks = [table for name, table in tables.items() if name.endswith("attention_mask") and table.shape == shape]
        if shape is None or not (masks or always):
            return None
        real = masks[0].cpu() != 0 if masks else torch.ones(shape, dtype=torch.bool, device="cpu")
        for row, span in zip(real, spans or (), strict=False):
            row[: span.start] = row[span.stop :] = False
        return Positions(((real.cumsum(1) - 1) % _COLUMNS).masked_fill(~real, _COLUMNS))

    def fold(self, part: Part, mesh: Mesh) -> Part:
        """[rows, length, features] becomes [rows, 1, 16, features], which no module's own output is mistaken for."""
        layout = part.layout
        if len(layout.shape) != 3 or layout.flat is not None or layout.shape[1] != self.columns.shape[1]:
            return part
        partial = dict(layout.partial)
        if layout.extent[1] != layout.shape[1]:
            if len(axes := mesh.names("tensor")) != 1:
                raise UnreadableError("nothing tells which axis cuts its positions")
            partial[axes[0]] = "sum"
        values = readable(part.values)
        held = self.columns[:, [position for span in layout.spans[1] for position in span]].to(values.device)
        wide = torch.promote_types(values.dtype, torch.float32)
        sums = values.new_zeros((len(values), _COLUMNS + 1, values.shape[2]), dtype=wide)
        for row, columns, own in zip(sums, held, values, strict=True):
            row.index_add_(0, columns, own.to(wide))
        folded = sums[:, None, :_COLUMNS].to(wide if values.dtype == torch.float16 else values.dtype)
        spans = (layout.spans[0], (range(1),), (range(_COLUMNS),), layout.spans[2])
        return Part(folded, Layout((layout.shape[0], 1, _COLUMNS, layout.shape[2]), spans, partial=partial))
