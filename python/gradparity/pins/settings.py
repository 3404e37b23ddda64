"""The pin `settings`: the optimizer's numbers that a scheduler may have set, such as the learning rate."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import mode
from typing import Any

from torch.optim import Optimizer

from ..capture.files import list_files, read_header
from ..model.optimizers import among, plain_setting
from .pin import Pin, PinnedRun


class RestoreSettings(Pin):
    """They are in the headers of the other run's capture, so there is nothing to save."""

    def __init__(self, run: PinnedRun, capture: Path) -> None:
        super().__init__(run)
        self._capture = capture
        self._differing: set[str] = set()

    def before_update(self, optimizer: Optimizer) -> None:
        run, groups = self.run, optimizer.param_groups
        files = sorted(list_files(self._capture).items(), reverse=True)  # so that rank 0 prevails
        headers = (read_header(path)[0] for (step, _), path in files if step == run.index)
        entries = (entry for header in headers for entry in header.get("optimizers", ()))
        theirs = {name: entry["settings"] for entry in entries for name in entry["parameters"]}
        members = [among(run.session.parameters, group["params"]) for group in groups]
        captured = [[theirs[p.name] for p in each if p.name in theirs] for each in members]
        for key, taken, own in _restore(groups, captured):
            if not key.endswith("lr") and key not in self._differing:  # the rate has an audit of its own
                self._differing.add(key)
                self.report(key, taken, own)
        run.restored("settings")

    def report(self, key: str, taken: Any, own: Any) -> None:
        """The first time that a setting differs, which the pin then hides."""
        self.run.note([f"{key}={taken} is copied from the candidate, and so unchecked; the reference had {own}"])


class RaiseRate(Pin):
    """Early in a long warm-up an update is lost in the weights' rounding. So it is taken at nearly the full rate.

    All groups get one factor, a power of 7, so that no difference between groups or ranks is lost.
    """

    def __init__(self, run: PinnedRun) -> None:
        super().__init__(run)
        self._own: list[tuple[dict[str, Any], float]] = []

    def before_update(self, optimizer: Optimizer) -> None:
        groups = [group for group in optimizer.param_groups if type(group.get("lr")) is float and group["lr"] > 0]
        if not groups or self.run.index == self.run.start:
            return
        full = max(float(g.get("initial_lr") or g.get("max_lr") or optimizer.defaults.get("lr") or 0) for g in groups)
        exponent = int(math.log(max(1, full / max(group["lr"] for group in groups)), 7))
        for group in groups if exponent > 1 else ():
            self._own.append((group, group["lr"]))
            group["lr"] *= 7**exponent
            self.run.note(["the learning rate was far below its full value, so it was raised for the updates to show"])

    def after_update(self) -> None:
        while self._own:
            group, rate = self._own.pop()
            group["lr"] = rate


def _restore(groups: list[dict[str, Any]], captured: list[list[Mapping[str, Any]]]) -> Iterator[tuple[str, Any, Any]]:
    """Copies what a scheduler may have changed, and yields each such setting with its new value and its old one.

    `captured` has the candidate's settings for each parameter of each group. The groups themselves stay this run's,
    so that a parameter in the wrong one still shows.
    """
    for key in dict.fromkeys(key for group in groups for key in group):
        pairs = []
        for group, members in zip(groups, captured, strict=True):
            values = [_hashable(settings.get(key)) for settings in members if key in group]
            if numbers := [value for value in values if _may_be_scheduled(key, value)]:
                # Where the candidate's differ among themselves, those that agree with this run's are right.
                value = _hashable(plain_setting(group[key]))
                pairs.append((group, value if value in numbers else mode(numbers)))
        own = [_hashable(plain_setting(group[key])) for group, _ in pairs]
        # No scheduler makes groups alike that were made to differ, as those with and without weight decay are.
        if key != "lr" and any(value != own[0] for value in own) and all(value == pairs[0][1] for _, value in pairs):
            continue
        for (group, value), before in zip(pairs, own, strict=True):
            if value != before:
                group[key] = value
                yield key, value, before


def _hashable(setting: Any) -> Any:
    return tuple(setting) if isinstance(setting, list) else setting


def _may_be_scheduled(key: str, value: Any) -> bool:
    """Numbers may, other than an epsilon. Switches such as `maximize` choose the algorithm."""
    values = value if isinstance(value, tuple) else [value]
    return not key.startswith("eps") and all(type(item) in (int, float) for item in values)
