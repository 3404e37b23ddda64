"""Audits the random numbers of the job's data ranks. One device would draw anew for each row."""

from collections.abc import Iterator
from itertools import combinations

from ..pins.batches import RestoreBatches
from ..pins.draws import Draw
from ..pins.pin import Pin
from ..pins.saved_inputs import SavedInputs
from ..recording.audit import Audit

_MOST_RANKS = 8  # that are held against each other


class AuditDraws(Pin):
    def __init__(self, batches: RestoreBatches) -> None:
        super().__init__(batches.run)
        self._ranks = batches.leaders

    def finish(self) -> None:
        weights = {parameter.value().layout.shape for parameter in self.run.session.parameters}
        faults: list[tuple[str, Draw]] = []
        others: list[Draw] = []
        for a, b in combinations(self._ranks[:_MOST_RANKS], 2):
            for draw in _drawn_alike(a, b):
                if draw.operator.startswith("normal") and draw.shape not in weights and len(draw.shape) > 1:
                    faults.append(("noise", draw))
                elif _are_timesteps(draw, a, b):
                    faults.append(("timesteps", draw))
                else:
                    others.append(draw)
        for what, draw in faults[:1]:
            text = f"data ranks with different samples draw the same {what}"
            self.run.audits.append(Audit("rng", text, "shared_randomness", self.run.start, draw.at))
        for draw in [] if faults else others[:1]:
            text = "the data ranks share their dropout masks, or other random numbers for their rows"
            self.run.audits.append(Audit("rng", text, at=draw.at, help="a seed for each would make them independent"))


def _drawn_alike(a: SavedInputs, b: SavedInputs) -> Iterator[Draw]:
    """The draws of each step that have a rank's rows, and that both ranks made from one state."""
    rows = {forward.rows for forwards in a.forwards.values() for forward in forwards}
    counts = list(a.counts.values())
    recurring = {site for site in counts[-1] if counts[0].get(site) != counts[-1][site]} if counts else set()
    for draw, twin in a.draws_beside(b, recurring):
        has_rows = bool(draw.shape) and draw.shape[0] in rows and not draw.operator.startswith("randperm")
        if has_rows and twin.shape == draw.shape and twin.state.equal(draw.state):
            yield draw


def _are_timesteps(draw: Draw, a: SavedInputs, b: SavedInputs) -> bool:
    """The model gets one number for each row, which is the same on both ranks, and another in each pass."""
    if max(draw.shape[1:], default=1) > 1:
        return False
    own, other = ([each.inputs for forwards in saved.forwards.values() for each in forwards] for saved in (a, b))
    for name, first in own[0].items() if len(own) == len(other) > 1 else ():
        is_shared = all(name in x and name in y and x[name].equal(y[name]) for x, y in zip(own, other, strict=True))
        if is_shared and first.numel() == len(first) == len(first.unique()) and not first.equal(own[1][name]):
            return True
    return False
