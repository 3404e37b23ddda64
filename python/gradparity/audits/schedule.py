"""Audits the learning rate, how often its scheduler is stepped, and the optimizer's other numbers."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..patching import Patches
from ..pins.batches import RestoreBatches
from ..pins.pin import Pin, PinnedRun
from ..pins.saved_inputs import SavedInputs, Ticks
from ..pins.settings import RestoreSettings
from ..recording.audit import Audit
from ..recording.lines import user_line


class WatchSchedule(Pin):
    """Comes before any pin that changes the rate."""

    def __init__(self, run: PinnedRun, ticks: dict[int, Ticks]) -> None:
        super().__init__(run)
        self.ticks = ticks  # by step
        self._counts: Counter[tuple[int, int]] = Counter()  # by the step that they lead to, and the scheduler
        self._at = ""
        self._lengths: set[int] = set()
        Patches().wrap(LRScheduler, "step", self._tick, traceable=True)

    def before_update(self, optimizer: Optimizer) -> None:
        index = self.run.index
        earlier = self.ticks[index].rates if index in self.ticks else ()
        rates = (*earlier, *(float(group.get("lr") or 0) for group in optimizer.param_groups))
        count = max((count for (step, _), count in self._counts.items() if step == index > 0), default=0)
        self.ticks[index] = Ticks(rates, count, self._at, frozenset(self._lengths))

    def _tick(self, step: Callable[..., None], scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
        run = self.run
        if run.index >= 0:
            self._counts[run.index + run.session.life.updated, id(scheduler)] += 1
            self._at = user_line()
            self._lengths.update(_whole_numbers_in(scheduler))
        step(scheduler, *args, **kwargs)


def _whole_numbers_in(scheduler: LRScheduler) -> Iterator[int]:
    values = [value for name, value in vars(scheduler).items() if name not in ("last_epoch", "_step_count")]
    for function in getattr(scheduler, "lr_lambdas", ()):
        values += getattr(function, "keywords", {}).values()
        values += (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
    return (value for value in values if type(value) is int)


class AuditSchedule(WatchSchedule):
    def __init__(self, batches: RestoreBatches) -> None:
        super().__init__(batches.run, {})
        self._batches = batches

    def finish(self) -> None:
        if audit := _differing_ranks(self._batches.everyone):
            return self.run.audits.append(audit)
        job = self._batches.first_rank.schedule
        steps = [(step, own, job[step]) for step, own in self.ticks.items() if step in job]
        never_learns = len(steps) > 1 and not any(rate for _, _, theirs in steps for rate in theirs.rates)
        for step, own, theirs in steps:
            mine, taken = (max(ticks.rates, default=0) for ticks in (own, theirs))
            if math.isclose(mine, taken, rel_tol=1e-9):
                continue
            rates = f"the job's learning rate in step {step} is {taken:g}, and one process's is {mine:g}"
            if never_learns:
                text = f"{rates}, and it stays 0 in all {len(steps)} steps"
                self.run.audits.append(Audit("settings", text, "wrong_schedule", step, theirs.at))
            elif theirs.count > own.count > 0 and not self._counts_epochs(step, own, theirs):
                text = f"{rates}: its scheduler is stepped {theirs.count} times in a step, and not {own.count}"
                self.run.audits.append(Audit("settings", text, "wrong_schedule", step, theirs.at))
            else:
                self.run.audits.append(Audit("settings", rates, help="the reference took the job's"))
            return
        if sum(own.count > theirs.count == 0 for _, own, theirs in steps) == len(steps) - 1 > 0:
            text = "one process steps its scheduler in every step, and the job in none"
            self.run.audits.append(
                Audit("settings", text, help="their learning rates will part as the schedule goes on")
            )

    def _counts_epochs(self, step: int, own: Ticks, theirs: Ticks) -> bool:
        """Whether the schedule lasts whole epochs, which the job's ranks together get through in fewer steps."""
        batches = self._batches
        for source, facts in batches.loaders.facts.items():
            job = batches.first_rank.loaders.get(batches.job_source(source))
            if job and job.batches and facts.batches and round(facts.batches / job.batches) * own.count == theirs.count:
                updates = facts.batches / max(1, len(batches.first_rank.forwards.get(step, ())))
                epochs = {max(1, math.floor(updates)), math.ceil(updates), facts.batches}
                if any(length and length % epoch == 0 for length in own.lengths & theirs.lengths for epoch in epochs):
                    return True
        return False


def _differing_ranks(ranks: list[SavedInputs]) -> Audit | None:
    """A schedule may change the rate so little or so late that no update shows this.

    One rank may send its rate to the others, which shows in rates that move together.
    """
    leader = ranks[0]
    for other in ranks[1:]:
        steps = sorted(leader.schedule.keys() & other.schedule.keys())
        rates = [[max(saved.schedule[step].rates, default=0) for step in steps] for saved in (leader, other)]
        if not steps or rates[0][0] != rates[1][0] or (rates[0] == rates[1] and len(set(rates[0])) > 1):
            continue
        for step, own, theirs in zip(steps, *rates, strict=True):
            ticks = leader.schedule[step], other.schedule[step]
            at = ticks[0].at or ticks[1].at
            if ticks[0].count != ticks[1].count:
                times = (
                    f"{_times(ticks[0].count)} on rank {leader.rank} and {_times(ticks[1].count)} on rank {other.rank}"
                )
                text = f"the scheduler is stepped {times} before step {step}"
            elif not math.isclose(own, theirs, rel_tol=1e-12):
                both = f"{own:.12g} on rank {leader.rank} and {theirs:.12g} on rank {other.rank}"
                text = f"the ranks' learning rates began equal, and in step {step} are {both}"
            else:
                continue
            return Audit("settings", text, "wrong_schedule", step, at, "set the learning rate alike on every rank")
    return None


def _times(count: int) -> str:
    return {0: "never", 1: "once"}.get(count, f"{count} times")


class AuditSettings(RestoreSettings):
    """A recipe may scale its weight decay or its betas with the batch, so a difference is only a warning."""

    def report(self, key: str, taken: Any, own: Any) -> None:
        taken, own = (f"{value:.7g}" if isinstance(value, float) else value for value in (taken, own))
        text = f"the job's optimizer has {key}={taken} in step {self.run.index}, and one process's has {own}"
        self.run.audits.append(Audit("settings", text, help="the reference took the job's"))
