"""Which positions of each row a rank has, where a context axis cuts them, and whether a tensor axis cuts the rows."""

from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor

from ..capture.layout import Spans
from ..model import peers
from ..model.mesh import Mesh
from ..model.tensors import Part, UnreadableError, local_of

ORDERS = ("contiguous", "zigzag")
_PEER_SECONDS = 60
_COMPARED = 1024  # values of each input


@dataclass(frozen=True)
class Cut:
    """One of `count` ranks' `length` positions. In zig-zag order, rank r has chunks r and 2 x count - 1 - r."""

    order: str
    count: int
    index: int
    length: int

    @property
    def spans(self) -> Spans:
        if self.order == "contiguous" or self.length % 2:
            return (range(self.index * self.length, (self.index + 1) * self.length),)
        size = self.length // 2
        return tuple(range(chunk * size, (chunk + 1) * size) for chunk in (self.index, 2 * self.count - 1 - self.index))

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(position for span in self.spans for position in span)

    def dim_in(self, shape: tuple[int, ...], row_dim: int | None) -> int | None:
        """The dimension of the positions, which lies next to that of the rows."""
        return next((dim for dim, size in enumerate(shape[:2]) if dim != row_dim and size == self.length), None)

    def place(self, part: Part, row_dim: int | None) -> Part:
        """A tensor without such a dimension is taken to be the same on every rank."""
        layout = part.layout
        dim = self.dim_in(layout.shape, row_dim)
        if dim is None and self.length in layout.shape[2:]:
            raise UnreadableError("it is not known how the context axis shards it")
        if dim is None:
            return part
        outer = layout.whole(layout.shape).with_dim(dim, self.spans, self.length * self.count)
        return replace(part, layout=layout.within(outer))


def names_positions(name: str) -> bool:
    return any(word.startswith("pos") for word in name.replace(".", "_").split("_"))


def find_cut(inputs: dict[str, Tensor], mesh: Mesh, length: int | None, declared: str | None) -> Cut | None:
    """In the declared order, or else the one that the model's position ids have. Without either it is contiguous."""
    count, index = mesh.size("context"), mesh.index("context")
    if count == 1 or length is None:
        return None
    return Cut(declared or _shown_order(inputs, count, index) or ORDERS[0], count, index, length)


def find_context_axes(inputs: dict[str, Tensor], mesh: Mesh, run: str) -> list[str]:
    """The data axis whose ranks' position ids together count through one row, if there is such an axis.

    The first rank's look like any data rank's, so the ranks tell each other.
    """
    if mesh.size("pipeline", "context") > 1 or mesh.size("data") == 1 or _position_ids(inputs) is None:
        return []
    orders = {name: _shown_order(inputs, *mesh.places()[name]) or "" for name in mesh.names("data")}
    for name, order in orders.items():
        peers.post(run, f"order/{name}", order)
    return [
        name
        for name, order in orders.items()
        if order
        and all(peers.read(run, f"order/{name}", rank, _PEER_SECONDS) == order for rank in mesh.ranks_along(name))
    ]


def cuts_rows(inputs: dict[str, Tensor], calls: list[dict[str, Any]], mesh: Mesh, run: str) -> bool:
    """Whether the ranks of a tensor axis each gave the model other rows, which it began by gathering."""
    axes = mesh.names("tensor")
    own = (call for call in calls if call["phase"] == "forward" and call["axes"] == axes)
    if len(axes) != 1 or mesh.size("pipeline", "context") > 1 or next(own, {}).get("op") != "all_gather":
        return False
    plain = (values for values in inputs.values() if type(values) is Tensor and values.layout == torch.strided)
    sums = repr([values.detach().double().flatten()[:_COMPARED].tolist() for values in plain if not values.is_nested])
    peers.post(run, "rows", digest := blake2b(sums.encode()).hexdigest())
    return any(peers.read(run, "rows", rank, _PEER_SECONDS) not in (digest, None) for rank in mesh.ranks_along(axes[0]))


def length_of(inputs: dict[str, Tensor], row_dim: int) -> int | None:
    """How many positions a row has: as its position ids say, or else its first input."""
    if (ids := _position_ids(inputs)) is not None:
        return ids.shape[-1]
    shapes = (local_of(values).shape for values in inputs.values() if values.ndim > 1 and not values.is_nested)
    return next((shape[1 if row_dim == 0 else 0] for shape in shapes), None)


def _position_ids(inputs: dict[str, Tensor]) -> Tensor | None:
    ids = (values for name, values in inputs.items() if names_positions(name) and not values.is_nested)
    return next((local_of(values) for values in ids if values.ndim in (1, 2) and not values.is_floating_point()), None)


def _shown_order(inputs: dict[str, Tensor], count: int, index: int) -> str | None:
    ids = _position_ids(inputs)
    if ids is None:
        return None
    cuts = (Cut(order, count, index, ids.shape[-1]) for order in ORDERS)
    return next(
        (cut.order for cut in cuts if bool((ids.cpu() == torch.tensor(cut.positions, device="cpu")).all())), None
    )
