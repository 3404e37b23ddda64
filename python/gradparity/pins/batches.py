"""The pin `batches`: the samples that the data ranks took, and which of them each forward pass got."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import brief
from ..recording.calls import Call, Plan
from ..recording.context import ORDERS, names_positions
from ..recording.step import Step
from .generators import Generators
from .loaders import Loaders, Source, unpack
from .passes import join_pass
from .pin import Pin, PinnedRun
from .regrouping import Regrouping, Share, count_of, share_of
from .rows import (
    Match,
    Origin,
    as_in_the_candidate,
    as_numbered,
    gains_terms,
    match_rows,
    positions_of,
    rowed_names,
    with_rows,
)
from .saved_inputs import STEPS_AHEAD, Forward, SavedInputs

_V = TypeVar("_V")
_Batch = tuple[list[tuple[bytes, Share]], Generators | None]  # its parts, and the states after the first was read
_OTHER_BATCH = "it got a different batch, as only a DataLoader's samples and PyTorch's random numbers can be joined"


class SaveBatches(Pin):
    """Other pins add to `inputs` and `forward`, so this one comes before them."""

    def __init__(self, run: PinnedRun, write: Callable[[SavedInputs], None]) -> None:
        super().__init__(run)
        self._write = write
        self.loaders = Loaders(self._on_batch, is_reference=False)
        self.inputs = SavedInputs()
        self.forward = Forward({})  # the latest
        self.inputs.generators[None] = Generators.take()
        self.at_last_batch: Generators | None = None

    def begin_forward(self, call: Call, plan: Plan) -> Plan:
        # Not every stage sees the tokens, and not every rank all of a row.
        self.inputs.pools = self.run.session.mesh.size("pipeline", "context") > 1
        inputs = with_rows(call.inputs) if call.stage == 0 else {}
        self.forward = Forward(inputs, stage=call.stage, number=call.number, length=call.length, cut=call.cut)
        self.inputs.forwards.setdefault(self.run.index, []).append(self.forward)
        return replace(plan, pools=self.inputs.pools)

    def end_forward(self, step: Step) -> None:
        self.forward.is_part = step.batch.has_part_of_the_rows

    def after_update(self) -> None:
        self.inputs.counts.setdefault(self.run.index, {}).update(self.loaders.counts)

    def finish(self) -> None:
        mesh = self.run.session.mesh
        self.inputs.rank, self.inputs.threads = mesh.rank, torch.get_num_threads()
        self.inputs.is_sketched = self.run.session.options.sketch
        self.inputs.data_place = tuple(mesh.places()[axis][1] for axis in mesh.names("data"))
        self.inputs.place = (mesh.index("context"), mesh.index("tensor"))
        self.inputs.caveats, self.inputs.axes, self.inputs.loaders = self.run.caveats, mesh.axes, self.loaders.facts
        self._write(self.inputs)

    def _on_batch(self, source: Source, number: int, samples: bytes | None, _: Any) -> None:
        if self.run.index + STEPS_AHEAD >= self.run.start:
            self.inputs.batches[source, number] = samples
            self.inputs.generators[source, number] = self.at_last_batch = Generators.take()


class RestoreBatches(Pin):
    """Other pins go by `matches`, so this one comes before them.

    Each of this run's batches stands for `per_pass` of the job's: that of every data rank, unless the loop makes up for
    the missing ranks by accumulating. From the step `joins_from` on it is all of those together, and before that the
    first of them. `ask_in_turn` is called if a loop with joined batches turns out to accumulate.

    With a `regrouping`, that deals the samples out. Without `gives_samples`, the run's own rows are only recognised.
    """

    def __init__(
        self,
        run: PinnedRun,
        ranks: list[list[SavedInputs]],
        ask_in_turn: Callable[[], None] | None,
        regrouping: Regrouping | None,
        gives_samples: bool,
    ) -> None:
        super().__init__(run)
        self._ask_in_turn, self.regrouping, self._gives_samples = ask_in_turn, regrouping, gives_samples
        self.ranks = ranks
        self._rows = 0  # of this step
        self.leaders = [each[0] for each in ranks]  # the first of those that share each data rank's rows
        self.everyone = [saved for each in ranks for saved in each]
        self.first_rank = self.leaders[0]
        self.per_pass = len(self.ranks)
        self.is_settled = False  # an earlier run has shown that number
        self.joins_from: float = 0
        self.loaders = Loaders(self._on_batch, is_reference=True)
        self.own_samples: dict[Source, list[bytes | None]] = {}  # that its loaders gave, by the job's source
        # The job's pass that the next one repeats, on the ranks that made it.
        self.replayed: list[Forward] | None = None
        self.is_repeating = False  # a pass that has been recorded already
        self.matches: list[Match] | None = None  # of the last forward pass
        self.joined = False  # the ranks' samples have been put together in some batch
        self._passes: list[list[Forward]] = []  # of this step, each on the ranks that shared it
        self._unused: list[Origin] = []
        self._forwards = 0  # of this step
        self._sources: dict[Source, Source] = {}  # the job's, by this run's
        self._sources_by_rank = [{source for source, _ in saved.batches} for saved in self.leaders]
        self.own_seed: int | None = None  # of PyTorch's generator, as the first batch was read

    def restore_first_generators(self) -> None:
        """For a loop that draws its data from them."""
        if self._gives_samples and "rng" not in self.run.own:
            index = self.regrouping.place[0] % len(self.ranks) if self.regrouping else 0
            self.leaders[index].generators[None].restore()

    @property
    def is_joining(self) -> bool:
        return self.run.index >= self.joins_from

    @property
    def job_caveats(self) -> dict[str, str]:
        """What the job knows to be different in a joined batch."""
        return {why: pin for saved in self.everyone for why, pin in saved.caveats.items()}

    def saved(self, of: Callable[[SavedInputs], dict[Any, _V]], key: Hashable, number: int) -> list[_V] | None:
        """What the data ranks had in the place of this run's item with that number."""
        first = number * self.per_pass
        count = self.per_pass if number >= self._first_joined(key) else 1
        places = [divmod(place, len(self.ranks)) for place in range(first, first + count)]
        found = [of(self.leaders[rank]).get((key, own)) for own, rank in places]
        return None if any(each is None for each in found) else [each for each in found if each is not None]

    def begin_step(self) -> None:
        index = self.run.index
        by_rank = [
            zip(*(saved.forwards.get(index, ()) for saved in saved_ranks), strict=False) for saved_ranks in self.ranks
        ]
        passes = [(number, list(each)) for own in by_rank for number, each in enumerate(own)]
        self._passes = [forwards for _, forwards in sorted(passes, key=lambda item: item[0])]
        self._unused, self._forwards, self._rows, self.replayed = [], 0, 0, None
        if self.is_joining or len(self.ranks[0]) > 1:
            for why, pin in self.job_caveats.items():
                self.run.caveat(pin, why)

    def begin_forward(self, call: Call, plan: Plan) -> Plan:
        plan = replace(plan, pools=self.first_rank.pools or self.run.session.mesh.size("pipeline") > 1)
        self.matches = None
        if self.regrouping:
            self.regrouping.expect_mesh(self.run.session.mesh)
        if call.stage > 0:
            return plan
        self._rows += call.rows or 0
        if not self.is_joining:
            return self._as_replayed(call, plan)
        self._forwards += 1
        has_used_all = self._forwards > 1 and not self._unused
        if self.joined and has_used_all and self.joins_from == 0 and not self.is_settled and self._ask_in_turn:
            self._ask_in_turn()
        own = with_rows(call.inputs)
        if self._passes and own.keys().isdisjoint(theirs := self._passes[0][0].inputs):
            own = dict(zip(theirs, own.values(), strict=False))  # a wrapper has its own names for them
        self.matches = self._match(own)
        if self.matches is None and any(each[0].cut for each in self._passes):
            # Whether other position ids are a fault shows in what the model makes of them.
            self.matches = self._match({name: values for name, values in own.items() if not names_positions(name)})
        if self.matches is None:
            advice = "" if self.joins_from else ". If an axis splits the sequences, name it with --role AXIS=context"
            advice += ". If the rows are padded, pad both runs' to one length" if self.regrouping else ""
            self.run.caveat("batches", _OTHER_BATCH + advice)
            return plan
        if gains_terms(own, self.matches):
            why = "its longer padding on the left may add a term to a sample's loss; ignore each sample's first label"
            self.run.caveat("batches", why)
        recorded, numbers = as_in_the_candidate(own, self.matches), self.matches[0].origin.joined.numbers
        if numbers is not None:
            recorded = as_numbered(recorded, numbers)
        self.run.restored("batches")
        return replace(
            plan, inputs=_without_rows(call) | recorded, spans=positions_of(own, self.matches), numbers=numbers
        )

    def after_update(self) -> None:
        session = self.run.session
        if not session.optimizer_steps.have_updated_all(session.parameters):
            return
        if self.regrouping:
            self.regrouping.expect_rows(self._rows, sum(join_pass(each, None).rows for each in self._passes))
        elif self._unused:
            self.run.caveat("batches", f"{_OTHER_BATCH}; its step lacks {len(self._unused)} of the job's rows")

    def _as_replayed(self, call: Call, plan: Plan) -> Plan:
        if self.replayed is None:
            return plan
        whole = join_pass(self.replayed, None)
        self.matches = [Match(Origin(whole, row), left=False) for row in range(whole.rows)]
        self.run.restored("batches")
        return replace(plan, inputs=_without_rows(call) | whole.inputs)

    def _first_joined(self, key: Hashable) -> float:
        """The number of the first batch or draw that belongs to a joined step, though a loop may fetch it earlier."""
        if not 0 < self.joins_from < math.inf:
            return self.joins_from
        step = int(self.joins_from)
        before, after = (self.first_rank.counts.get(each, {}).get(key, 0) for each in (step - 1, step))
        regular = step * (after - before)
        return regular if 0 < before - regular <= after - before else before

    def job_source(self, own: Source) -> Source:
        """Another script's lines tell nothing, so there the job's sources are taken in the order of their use."""
        theirs = list(dict.fromkeys(source for source, _ in self.first_rank.batches))
        files = {line.rpartition(":")[0] for lines, _ in theirs for line in lines}
        if own in theirs or (own[0] and all(line.rpartition(":")[0] in files for line in own[0]) and len(theirs) > 1):
            return own
        unused = [source for source in theirs if source not in self._sources.values()]
        return self._sources.setdefault(own, unused[0] if unused else own)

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

    def _on_batch(self, source: Source, number: int, own: bytes | None, collate: Callable[[list[Any]], Any]) -> Any:
        source = self.job_source(source)
        if self.run.start == 0:
            self.own_samples.setdefault(source, []).append(own)
        if not self._gives_samples or not all(source in sources for sources in self._sources_by_rank):
            return None
        parts, generators = self._dealt(source, number, own) if self.regrouping else self._of_all_ranks(source, number)
        if not parts:
            return None
        try:
            batch = collate([share_of(unpack(packed), share) for packed, share in parts])
        except Exception as error:
            self.run.caveat("batches", f"the ranks' samples could not be collated together: {brief(error)}")
            return None
        self.joined |= len(parts) > 1
        self.own_seed = torch.initial_seed() if self.own_seed is None else self.own_seed
        if generators and "rng" not in self.run.own:
            generators.restore()
        return batch

    def _of_all_ranks(self, source: Source, number: int) -> _Batch:
        found = self.saved(lambda saved: saved.batches, source, number) or ()
        # Ranks that read the same samples go on to cut them up, as does a rank that reads for all.
        samples = dict.fromkeys(each for each in found if each is not None)
        generators = self.saved(lambda saved: saved.generators, source, number)
        return [(each, Share()) for each in samples], generators[0] if generators else None

    def _dealt(self, source: Source, number: int, own: bytes | None) -> _Batch:
        assert self.regrouping is not None
        ranks, stretch = self.leaders, self.regrouping.stretch

        def batch_of(saved: SavedInputs, number: int) -> tuple[bytes, Generators | None] | None:
            packed = saved.batches.get((source, number))
            return None if packed is None else (packed, saved.generators.get((source, number)))

        def width(theirs: tuple[bytes, Any]) -> Fraction:
            return stretch * Fraction(count_of(unpack(own)), count_of(unpack(theirs[0]))) if own else stretch

        shared = {saved.batches.get((source, number)) for saved in ranks}
        if len(ranks) > 1 and len(shared) == 1 and (whole := batch_of(ranks[0], number)):
            return [(whole[0], Share())], whole[1]
        dealt = self.regrouping.deal(ranks, batch_of, source, number, width) or []
        return [(packed, share) for (packed, _), share in dealt], dealt[0][0][1] if dealt else None


class CapturedBatch(Pin):
    """In a replay: records the inputs as they were captured, and not as the replay has cast them."""

    def __init__(self, run: PinnedRun, inputs: Mapping[str, Tensor]) -> None:
        super().__init__(run)
        self._inputs = inputs

    def end_step(self, step: Step) -> dict[str, Any]:
        step.batch.replace_inputs(self._inputs)
        self.run.restored("batches")
        return {}


def _without_rows(call: Call) -> dict[str, Tensor]:
    return {name: values for name, values in call.inputs.items() if name not in rowed_names(call.inputs)}
