"""Audits the copies of weights that a loop updates beside its optimizer, such as a moving average or a teacher."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from ..errors import GradparityError
from ..model.modules import class_name
from ..model.sharded import ShardedModel
from ..pins.batches import RestoreBatches
from ..pins.companions import Companions, RestoreCompanions
from ..pins.loose_copies import Holder, loose_copies, parts_in
from ..pins.pin import Pin
from ..pins.saved_inputs import SavedInputs
from ..pins.tensor_files import Keyed, Unchanged
from ..pins.weights import values_of
from ..recording.audit import Audit
from ..recording.step import Step

_INSIDE, _LOOSE = "inside", "loose"


class WatchCopies(Pin):
    """Notes which of them have changed from the start of one step to that of the next."""

    def __init__(self, companions: Companions, seen: SavedInputs) -> None:
        super().__init__(companions.run)
        self._companions, self.seen = companions, seen
        self._last: Step | None = None
        self._unchanged: dict[str, Unchanged] = {}
        self._loose: list[Holder] | None = None
        self.names = {  # by structure
            _INSIDE: "the copy of the weights inside the model",
            _LOOSE: "a list or dictionary of tensors like the weights",
        }

    def begin_step(self) -> None:
        if not self.run.is_recorded:
            return
        changed = self.seen.changed_copies[self.run.index] = Counter()
        for name, values in self._copies():
            structure, is_new = name.partition(".")[0], name not in self._unchanged
            with suppress(GradparityError):
                others = list(self._unchanged.setdefault(name, Unchanged()).left_out_of(values))
                changed[structure] += bool(others) and not is_new
                self.seen.copies[structure] += is_new and any(part.values.numel() for _, part in others)

    def _copies(self) -> Iterator[tuple[str, Keyed]]:
        session = self.run.session
        if self._last and self._last.idle_copies:
            yield _INSIDE, values_of(self._last.idle_copies)
        for name, module in self._companions.found:
            with suppress(GradparityError):
                parameters = ShardedModel(module, None, {}).parameters
                self.names[name.partition(".")[0]] = f"the {class_name(module)} beside the trained model"
                yield name, values_of(parameters)
        if self._loose is None:
            others = [module for _, module in self._companions.found]
            self._loose = loose_copies(session.modules[0].module, others, session.optimizers)
        for number, holder in enumerate(self._loose):
            yield f"{_LOOSE}.{number}", parts_in(holder, session.mesh)

    def end_step(self, step: Step) -> dict[str, object]:
        self._last = step
        return {}


class AuditCopies(WatchCopies):
    def __init__(self, companions: RestoreCompanions, batches: RestoreBatches) -> None:
        super().__init__(companions, SavedInputs())
        companions.on_restored = self._start_anew
        self._ranks = batches.everyone

    def _start_anew(self, name: str, model: ShardedModel) -> None:
        """What a pin does to it is no change by the loop."""
        list(self._unchanged.get(name, Unchanged()).left_out_of(values_of(model.parameters)))

    def finish(self) -> None:
        steps = self.seen.changed_copies
        for structure, name in self.names.items():
            wanted = max((changed[structure] for changed in steps.values()), default=0)
            holders = [saved for saved in self._ranks if saved.copies[structure] >= self.seen.copies[structure]]
            stale = [
                saved.rank
                for saved in holders
                if steps.keys() <= saved.changed_copies.keys()
                and max(changed[structure] for changed in saved.changed_copies.values()) < wanted
            ]
            if stale:
                where = "any rank" if len(stale) == len(holders) else f"rank {stale[0]}, which holds it too"
                text = f"one process updates {name}, and in the job it does not change on {where}"
                self.run.audits.append(Audit("copies", text, "stale_copy", self.run.start))
