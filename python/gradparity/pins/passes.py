"""A forward pass of the candidate as one device would have made it, from the parts of the ranks that shared it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..recording.context import Cut
from ..routing.choices import Pass, Share
from .saved_inputs import Forward


@dataclass(frozen=True, eq=False)
class JoinedPass:
    inputs: dict[str, Tensor]  # with each row's positions in order
    groups: list[list[Forward]]  # by the positions that they had, each over the tensor ranks
    cuts: list[Cut]  # of those groups; empty if they had all positions
    numbers: list[int] | None  # that the candidate's capture gives to each position
    routing: Pass

    @property
    def rows(self) -> int:
        return self.groups[0][0].rows

    def in_order(self, parts: list[Tensor], dim: int) -> Tensor:
        """Joins one tensor of each group along the positions."""
        return _in_order(parts, dim, self.cuts)


def join_pass(forwards: list[Forward], order: str | None) -> JoinedPass:
    """`order` is how a context axis is taken to have cut the rows, which the candidate may not have known."""
    if forwards[0].is_part:
        rows = {name: torch.cat([forward.inputs[name] for forward in forwards]) for name in forwards[0].inputs}
        forwards = [replace(forward, inputs=rows) for forward in forwards]
    groups: dict[Cut | None, list[Forward]] = {}
    for forward in forwards:
        groups.setdefault(forward.cut, []).append(forward)
    stated = [cut for cut in groups if cut is not None]
    cuts = [replace(cut, order=order or cut.order) for cut in stated]
    inputs, numbers = dict(forwards[0].inputs), None
    if cuts:
        for name, values in inputs.items():
            parts = [group[0].inputs.get(name, values) for group in groups.values()]
            if cuts[0].dim_in(tuple(values.shape), 0) == 1 and len({part.shape for part in parts}) == 1:
                inputs[name] = _in_order(parts, 1, cuts)
        numbers = _in_order([torch.tensor(cut.positions, device="cpu") for cut in stated], 0, cuts).tolist()
    held = dict(zip(stated, (cut.positions for cut in cuts), strict=True))
    shares = [Share(own.choices, own.length, held[own.cut] if own.cut else None) for own in forwards]
    return JoinedPass(inputs, list(groups.values()), cuts, numbers, Pass(forwards[0].rows, shares))


def _in_order(parts: list[Tensor], dim: int, cuts: list[Cut]) -> Tensor:
    positions = torch.tensor([position for cut in cuts for position in cut.positions], device=parts[0].device)
    return torch.cat(parts, dim).index_select(dim, positions.argsort())
