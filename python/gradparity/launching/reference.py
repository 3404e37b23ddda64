"""The run to compare with. It gets the candidate's weights, samples and random draws, and computes all else itself."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..capture.files import list_files, read_header
from ..errors import brief
from ..model.optimizers import among
from ..recording.context import ORDERS, names_positions
from ..recording.guide import Call, Plan
from ..replaying.optimizers import restore_settings, settings_by_name
from ..routing.choices import Source as Routed
from . import stitching
from .draws import Draw, Draws, call_site
from .feed import Feed, Forward, Site, read_feeds
from .imports import replace
from .job import Job
from .loaders import Loaders, Source
from .passes import whole_of
from .rows import Match, Origin, as_in_the_candidate, as_numbered, gains_terms, match_rows, positions_of, with_rows
from .run import Run
from .weights import WeightsIn, optimizer_state, saved_buffers

_K = TypeVar("_K")
_V = TypeVar("_V")


class Reference(Run):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._ranks = read_feeds(job.feed)
        self.doubts = list(dict.fromkeys(doubt for feeds in self._ranks for feed in feeds for doubt in feed.doubts))
        self.loaders = Loaders(self._on_batch, packs=False)
        self._draws = Draws(self._on_draw)
        self._weights: WeightsIn | None = None
        self._sites: Counter[Site] = Counter()
        self._repeats: dict[tuple[Any, ...], Callable[[], Tensor | None]] = {}  # by the state that a draw began with
        self._passes: list[list[Forward]] = []  # of this step, each on the ranks that shared it
        self._unused: list[Origin] = []
        self._matches: list[Match] | None = None  # of the last forward pass
        self._drawn: int | None = None  # in the forward pass under way
        self._forwards = 0  # of this step
        self._joined = False  # the ranks' rows have been put together in some batch
        self._own_rows: set[int] = set()  # the modules that normalise over each rank's
        replace(nn.modules.batchnorm._BatchNorm, "forward", self._normalise)

    def begin_step(self, index: int) -> None:
        super().begin_step(index)
        if not self.is_recorded:
            return
        session, self._forwards = self.session, 0
        self._repeats.clear()
        self._own_rows = {id(named.module) for named in session.modules if named.name in self._ranks[0][0].batch_norms}
        by_rank = [zip(*(feed.forwards.get(index, ()) for feed in feeds), strict=False) for feeds in self._ranks]
        passes = sorted(
            ((number, list(each)) for own in by_rank for number, each in enumerate(own)), key=lambda item: item[0]
        )
        self._passes, self._unused = [forwards for _, forwards in passes], []
        self._weights = WeightsIn(self.job.feed, index)
        if self._weights:
            if not self._weights.load((f"param/{p.name}", part) for p in session.parameters for part in p.copies()):
                self.doubt("its model has none of the run's parameters under their names")
            self._weights.load(saved_buffers(session))

    def begin_forward(self, call: Call) -> Plan:
        folds, self._drawn = self._ranks[0][0].folds or self.session.mesh.size("pipeline") > 1, 0
        if call.stage > 0:
            self._matches = None
            return Plan(folds=folds)
        self._forwards += 1
        if self._joined and self._forwards > len(self._ranks[0][0].forwards.get(self.index, ())) > 0:
            self.job.stop("again")  # it makes up for the missing ranks by accumulating
        own = with_rows(call.inputs)
        self._matches = self._match(own)
        if self._matches is None and any(each[0].cut for each in self._passes):
            # Whether other position ids are a fault shows in what the model makes of them.
            self._matches = self._match({name: values for name, values in own.items() if not names_positions(name)})
        if self._matches is None:
            self.doubt(
                "its rows are not the run's; the samples of a DataLoader and PyTorch's random draws can be "
                "passed on, and no other data. If an axis cuts the rows by position, name it with --role AXIS=context"
            )
            return Plan(folds=folds)
        if gains_terms(own, self._matches):
            self.doubt("its further padding on the left may add a term to a row's loss; ignore each row's first label")
        recorded, numbers = as_in_the_candidate(own, self._matches), self._matches[0].origin.whole.numbers
        if numbers is not None:
            recorded = as_numbered(recorded, numbers)
        sources = [Routed(match.origin.whole.routing, match.origin.row, match.left) for match in self._matches]
        return Plan(call.inputs | recorded, positions_of(own, self._matches), numbers, folds, sources)

    def end_forward(self) -> None:
        self._drawn = None
        step = self.session.step
        if step and step.routers.unpinned and step.precision.header({}).get("compute") in ("bf16", "fp16"):
            self.doubt(f"the choice of experts after {min(step.routers.unpinned)} has no counterpart in the run")

    def _match(self, own: dict[str, Tensor]) -> list[Match] | None:
        """The step's first pass also finds the order in which a context axis cut the rows."""
        if self._forwards > 1:
            return match_rows(own, self._unused)
        for order in (None, *ORDERS) if any(each[0].cut for each in self._passes) else (None,):
            wholes = [whole_of(forwards, order) for forwards in self._passes]
            self._unused = [Origin(whole, row) for whole in wholes for row in range(whole.rows)]
            if matches := match_rows(own, self._unused):
                return matches
        return None

    def before_update(self, optimizer: Optimizer) -> None:
        """Takes what a schedule has set, which may depend on the number of ranks or of batches."""
        if self._weights and self.index == self.job.start > 0:
            self._weights.load(optimizer_state(self.session, optimizer))
        files = sorted(list_files(Path(self.job.candidate or "")).items(), reverse=True)  # so that rank 0 prevails
        theirs = settings_by_name(read_header(path)[0] for (step, _), path in files if step == self.index)
        groups = optimizer.param_groups
        rates = [float(group.get("lr") or 0) for group in groups]
        members = [among(self.session.parameters, group["params"]) for group in groups]
        for warning in restore_settings(
            groups, [[theirs[p.name] for p in each if p.name in theirs] for each in members]
        ):
            self.note(warning)
        for own, group in zip(rates, groups, strict=True):
            if own != float(group.get("lr") or 0):
                self.note(
                    f"in step {self.index} the reference took the run's learning rate of {group['lr']:g}; "
                    f"its own was {own:g}"
                )
                break

    def after_update(self) -> None:
        if self._unused and self.session.turns.have_updated_all(self.session.parameters):
            self.doubt(f"its step lacks {len(self._unused)} of the run's rows; it must take the whole batch")
        super().after_update()

    def header(self) -> dict[str, Any]:
        return {"copied": ["param"]}

    def _sources(self, of: Callable[[Feed], dict[tuple[_K, int], _V]], key: _K, number: int) -> list[_V] | None:
        """What the data ranks had in the place of this run's item with that number."""
        ranks = [feeds[0] for feeds in self._ranks]
        if self.job.in_turn:
            number, rank = divmod(number, len(ranks))
            ranks = [ranks[rank]]
        found = [of(feed)[key, number] for feed in ranks if (key, number) in of(feed)]
        return found if len(found) == len(ranks) else None

    def _on_batch(self, source: Source, number: int, _: bytes | None, collate: Callable[[list[bytes]], Any]) -> Any:
        found = self._sources(lambda feed: feed.batches, source, number) or [None]
        samples = [each for each in found if each is not None]
        if len(samples) < len(found) or _is_distributed():
            return None
        try:
            batch = collate(samples)
        except Exception as error:
            self.doubt(f"the ranks' samples could not be collated together: {brief(error)}")
            return None
        self._joined |= len(samples) > 1
        return batch

    def _on_draw(self, draw: Draw, device: torch.device) -> Tensor | None:
        key = (draw.operator, draw.shape, draw.state.numpy().tobytes())
        if torch._C._current_graph_task_id() != -1:
            repeat = self._repeats.get(key, lambda: None)
        elif self._drawn is not None:
            repeat = (
                partial(stitching.by_rows, draw, device, self._matches, self._drawn) if self._matches else lambda: None
            )
            self._repeats[key], self._drawn = repeat, self._drawn + 1
        else:
            repeat = self._repeats[key] = self._outside(draw, device)
        try:
            values = repeat()
        except RuntimeError:  # as for the state of another kind of device
            values = None
        if values is None and self.is_recorded and self.session.step is not None and not self.session.is_updated:
            path, line = call_site()
            self.doubt(f"the random numbers drawn at {Path(path).name}:{line} have no counterpart in the run")
        return values

    def _outside(self, draw: Draw, device: torch.device) -> Callable[[], Tensor | None]:
        site = call_site()
        self._sites[site] += 1
        theirs = self._sources(lambda feed: feed.draws, site, self._sites[site] - 1)
        if theirs is None:
            return lambda: None
        # A loop that makes its own batch, or names its size, asks for one rank's rows.
        sizes = {forward.rows for forwards in self._ranks[0][0].forwards.values() for forward in forwards}
        alone = len(theirs) > 1 and bool(draw.shape) and draw.shape[0] in sizes and theirs[0].shape == draw.shape
        differ = not all(each.state.equal(theirs[0].state) for each in theirs)
        widen = alone and self._draws.in_factory and (differ or self._joined) and not _is_distributed()
        self._joined |= widen
        return partial(stitching.by_ranks, draw, device, theirs, widen)

    def _normalise(self, forward: Callable[..., Tensor], module: nn.Module, values: Tensor) -> Tensor:
        if (
            id(module) not in self._own_rows
            or not module.training
            or not self._matches
            or len(values) % len(self._matches)
        ):
            return forward(module, values)
        each = len(values) // len(self._matches)
        passes: dict[int, list[int]] = {}
        for row, match in enumerate(self._matches):
            passes.setdefault(id(match.origin.whole), []).extend(range(row * each, (row + 1) * each))
        order = torch.tensor([row for rows in passes.values() for row in rows], device=values.device)
        return torch.cat([forward(module, values[rows]) for rows in passes.values()])[order.argsort()]


def _is_distributed() -> bool:
    """A sharded reference keeps its own rows: which ranks share them is not known when its first batch is read."""
    return torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
