"""The pin `batches`: the samples that the data ranks took, and which of them each forward pass got."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import brief
from ..recording.calls import Call, Plan
from ..recording.context import ORDERS, names_positions
from ..recording.step import Step
from .loaders import Loaders, Source
from .passes import join_pass
from .pin import Pin, PinnedRun
from .rows import Match, Origin, as_in_the_candidate, as_numbered, gains_terms, match_rows, positions_of, with_rows
from .saved_inputs import STEPS_AHEAD, Forward, SavedInputs, read_saved_inputs

_K = TypeVar("_K")
_V = TypeVar("_V")


class SaveBatches(Pin):
    """Other pins add to `inputs` and `forward`, so this one comes before them."""

    def __init__(self, run: PinnedRun, folder: Path) -> None:
        super().__init__(run)
        self._folder = folder
        self.loaders = Loaders(self._on_batch, packs=True)
        self.inputs = SavedInputs()
        self.forward = Forward({})  # the latest
        self.count = 0  # of the batches that loaders have given

    def begin_forward(self, call: Call, plan: Plan) -> Plan:
        # Not every stage sees the tokens, and not every rank all of a row.
        self.inputs.pools = self.run.session.mesh.size("pipeline", "context") > 1
        inputs = with_rows(call.inputs) if call.stage == 0 else {}
        self.forward = Forward(inputs, stage=call.stage, number=call.number, length=call.length, cut=call.cut)
        self.inputs.forwards.setdefault(self.run.index, []).append(self.forward)
        return replace(plan, pools=self.inputs.pools)

    def finish(self) -> None:
        mesh = self.run.session.mesh
        self.inputs.data_place = tuple(mesh.places()[axis][1] for axis in mesh.names("data"))
        self.inputs.place = (mesh.index("context"), mesh.index("tensor"))
        self.inputs.caveats = self.run.caveats
        self.inputs.write(self._folder, mesh.rank)

    def _on_batch(self, source: Source, number: int, samples: bytes | None, _: Any) -> None:
        self.count += 1
        if self.run.index + STEPS_AHEAD >= self.run.start:
            self.inputs.batches[source, number] = samples


class RestoreBatches(Pin):
    """Other pins go by `matches`, so this one comes before them.

    With `in_turn` each batch is one data rank's, and otherwise all of theirs together. `ask_in_turn` is called if the
    loop turns out to need the former.
    """

    def __init__(self, run: PinnedRun, folder: Path, in_turn: bool, ask_in_turn: Callable[[], None]) -> None:
        super().__init__(run)
        self._in_turn, self._ask_in_turn = in_turn, ask_in_turn
        self._ranks = read_saved_inputs(folder)
        for saved_ranks in self._ranks:
            for saved in saved_ranks:
                run.caveats |= saved.caveats
        self.first_rank = self._ranks[0][0]
        self.loaders = Loaders(self._on_batch, packs=False)
        self.matches: list[Match] | None = None  # of the last forward pass
        self.joined = False  # the ranks' samples have been put together in some batch
        self._passes: list[list[Forward]] = []  # of this step, each on the ranks that shared it
        self._unused: list[Origin] = []
        self._forwards = 0  # of this step

    def saved(self, of: Callable[[SavedInputs], dict[tuple[_K, int], _V]], key: _K, number: int) -> list[_V] | None:
        """What the data ranks had in the place of this run's item with that number."""
        ranks = [saved_ranks[0] for saved_ranks in self._ranks]
        if self._in_turn:
            number, rank = divmod(number, len(ranks))
            ranks = [ranks[rank]]
        found = [of(saved)[key, number] for saved in ranks if (key, number) in of(saved)]
        return found if len(found) == len(ranks) else None

    def begin_step(self) -> None:
        index = self.run.index
        by_rank = [
            zip(*(saved.forwards.get(index, ()) for saved in saved_ranks), strict=False) for saved_ranks in self._ranks
        ]
        passes = [(number, list(each)) for own in by_rank for number, each in enumerate(own)]
        self._passes = [forwards for _, forwards in sorted(passes, key=lambda item: item[0])]
        self._unused, self._forwards = [], 0

    def begin_forward(self, call: Call, plan: Plan) -> Plan:
        plan = replace(plan, pools=self.first_rank.pools or self.run.session.mesh.size("pipeline") > 1)
        self.matches = None
        if call.stage > 0:
            return plan
        self._forwards += 1
        if self.joined and self._forwards > len(self.first_rank.forwards.get(self.run.index, ())) > 0:
            self._ask_in_turn()  # it makes up for the missing ranks by accumulating
        own = with_rows(call.inputs)
        self.matches = self._match(own)
        if self.matches is None and any(each[0].cut for each in self._passes):
            # Whether other position ids are a fault shows in what the model makes of them.
            self.matches = self._match({name: values for name, values in own.items() if not names_positions(name)})
        if self.matches is None:
            self.run.caveat(
                "batches",
                "it got a different batch. Only a DataLoader's samples and PyTorch's random numbers can be passed "
                "on to it. If an axis splits the sequences, name it with --role AXIS=context",
            )
            return plan
        if gains_terms(own, self.matches):
            why = "its longer padding on the left may add a term to a sample's loss; ignore each sample's first label"
            self.run.caveat("batches", why)
        recorded, numbers = as_in_the_candidate(own, self.matches), self.matches[0].origin.joined.numbers
        if numbers is not None:
            recorded = as_numbered(recorded, numbers)
        self.run.restored("batches")
        return replace(plan, inputs=call.inputs | recorded, spans=positions_of(own, self.matches), numbers=numbers)

    def after_update(self) -> None:
        session = self.run.session
        if self._unused and session.optimizer_steps.have_updated_all(session.parameters):
            why = f"its step lacks {len(self._unused)} of the job's samples; it must take the whole global batch"
            self.run.caveat("batches", why)

    def _match(self, own: dict[str, Tensor]) -> list[Match] | None:
        """The step's first pass also finds the order in which a context axis cut the rows."""
        if self._forwards > 1:
            return match_rows(own, self._unused)
        for order in (None, *ORDERS) if any(each[0].cut for each in self._passes) else (None,):
            wholes = [join_pass(forwards, order) for forwards in self._passes]
            self._unused = [Origin(whole, row) for whole in wholes for row in range(whole.rows)]
            if matches := match_rows(own, self._unused):
                return matches
        return None

    def _on_batch(self, source: Source, number: int, _: bytes | None, collate: Callable[[list[bytes]], Any]) -> Any:
        found = self.saved(lambda saved: saved.batches, source, number) or [None]
        samples = [each for each in found if each is not None]
        if len(samples) < len(found) or is_distributed():
            return None
        try:
            batch = collate(samples)
        except Exception as error:
            self.run.caveat("batches", f"the ranks' samples could not be collated together: {brief(error)}")
            return None
        self.joined |= len(samples) > 1
        return batch


class CapturedBatch(Pin):
    """In a replay: records the inputs as they were captured, and not as the replay has cast them."""

    def __init__(self, run: PinnedRun, inputs: Mapping[str, Tensor]) -> None:
        super().__init__(run)
        self._inputs = inputs

    def end_step(self, step: Step) -> dict[str, Any]:
        step.batch.replace_inputs(self._inputs)
        self.run.restored("batches")
        return {}


def is_distributed() -> bool:
    """A sharded reference keeps its own batches: which ranks share them is not known when the first is read."""
    return torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
