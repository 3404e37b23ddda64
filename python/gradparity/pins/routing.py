"""The pin `routing`: the experts that each token got, so that a token near a tie takes the same in both runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..capture.reader import RankFile
from ..recording.calls import Call, Plan
from ..recording.step import Step
from ..routing.choices import Source
from ..routing.stored import sources_in
from .batches import RestoreBatches, SaveBatches
from .pin import Pin, PinnedRun


class SaveRouting(Pin):
    def __init__(self, batches: SaveBatches) -> None:
        super().__init__(batches.run)
        self._batches = batches

    def end_forward(self, step: Step) -> None:
        self._batches.forward.choices = step.routers.choices


class RestoreRouting(Pin):
    """`sources_of` gives the origin of each row of a forward pass."""

    def __init__(self, run: PinnedRun, sources_of: Callable[[Call], Sequence[Source]]) -> None:
        super().__init__(run)
        self._sources_of = sources_of

    @staticmethod
    def of_batches(batches: RestoreBatches) -> "RestoreRouting":
        def sources_of(_: Call) -> list[Source]:
            return [Source(each.origin.joined.routing, each.origin.row, each.left) for each in batches.matches or ()]

        return RestoreRouting(batches.run, sources_of)

    @staticmethod
    def of_capture(run: PinnedRun, files: list[RankFile]) -> "RestoreRouting":
        sources = sources_in(files)
        return RestoreRouting(run, lambda call: sources if call.rows == len(sources) else ())

    def begin_forward(self, call: Call, plan: Plan) -> Plan:
        return replace(plan, sources=self._sources_of(call))

    def end_forward(self, step: Step) -> None:
        if step.routers.header():
            self.run.restored("routing")
        if step.routers.unpinned and step.precision.is_narrow():
            why = f"the choice of experts after {min(step.routers.unpinned)} has no counterpart in the job"
            self.run.caveat("routing", why)
