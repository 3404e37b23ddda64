"""All that is in place between the sampled steps: it counts backward passes and updates, and hears of new wrappers."""

import atexit
from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer

from ..errors import RecordingError
from ..model import peers
from ..patching import Patches
from ..recording.cuda_graphs import refuse_cuda_graph
from ..recording.lines import shown_site
from ..recording.operators import eager
from .spool import Spool
from .training import Shared, Training

_FIRST = "first"
_SPARE_PASSES = 16  # backward passes that may follow the last update, beyond those of a few steps


class Watcher:
    """Of one process. It holds no strong reference to anything of the job's, and no method raises."""

    def __init__(self, spool: Spool) -> None:
        self._shared = Shared(spool)
        self._trainings: WeakKeyDictionary[Optimizer, Training] = WeakKeyDictionary()
        self._latest: Training | None = None  # which outlives its optimizer, as the next may be made later
        self._made_at: Counter[tuple[str, int]] = Counter()
        self._wrapped: set[type] = set()
        self._begin_backward, self._end_step = self._guarded(self._count_backward), self._guarded(self._stepped)
        Patches().wrap(torch.autograd, "backward", self._backward, traceable=True)
        self._joins = self._at_last_update = self._most_in_a_step = 0
        Patches().wrap(Join, "__exit__", self._leave_join, traceable=True)
        register_module_module_registration_hook(self._guarded(self._adopted))
        atexit.register(self._guarded(self._check_the_end))

    def add_optimizer(self, optimizer: Optimizer) -> None:
        training = next((each for each in self._all() if each.may_own(optimizer)), None)
        if training is None:
            # Some ranks may train a second model alone, so its name cannot be a count of the models.
            self._made_at[site := shown_site()] += 1
            training = Training(self._shared, f"{site}/{self._made_at[site]}" if self._latest else _FIRST)
        self._latest = self._trainings[optimizer] = training
        training.add_optimizer(optimizer)
        if type(optimizer) not in self._wrapped:
            # PyTorch's own hooks would not do, as none can be removed while they run.
            self._wrapped.add(type(optimizer))
            Patches().wrap(type(optimizer), "step", self._step, traceable=True)

    def _all(self) -> list[Training]:
        return list(dict.fromkeys(filter(None, [*self._trainings.values(), self._latest])))

    def _guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            try:
                function(*args)
            except Exception as error:
                self._shared.spool.failed(error)

        return eager(call)

    def _backward(self, backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._begin_backward()
        backward(*args, **kwargs)

    def _count_backward(self) -> None:
        self._shared.backwards += 1
        refuse_cuda_graph()

    def _step(self, step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        self._shared.open_updates += 1
        try:
            result = step(optimizer, *args, **kwargs)
        finally:
            self._shared.open_updates -= 1
        self._end_step(optimizer)
        return result

    def _leave_join(self, leave: Callable[..., Any], join: Join, kind: type | None, *error: Any) -> Any:
        """A rank that has run out of data misses steps, and must count on from where the others are."""
        self._joins += 1
        self._guarded(self._post_steps)()
        result = leave(join, kind, *error)  # which ends once every rank is here
        if kind is None and join._enable:
            self._guarded(self._catch_up)(torch.distributed.get_process_group_ranks(join._process_group))
        return result

    def _post_steps(self) -> None:
        for training in (each for each in self._all() if each.name == _FIRST):
            peers.post(training.name, f"join/{self._joins % 2}", str(training.index))

    def _catch_up(self, ranks: list[int]) -> None:
        for training in (each for each in self._all() if each.name == _FIRST):
            posted = (peers.read(training.name, f"join/{self._joins % 2}", rank, 1) for rank in ranks)
            training.skip_to(max(int(index or 0) for index in posted))

    def _check_the_end(self) -> None:
        if steps := max((training.index for training in self._all()), default=0):
            self._shared.spool.end(steps)
        if (passes := self._shared.backwards - self._at_last_update) > 4 * self._most_in_a_step + _SPARE_PASSES:
            raise RecordingError(
                f"the job's last {passes} backward passes were followed by no PyTorch optimizer's step"
            )

    def _stepped(self, optimizer: Optimizer) -> None:
        self._most_in_a_step = max(self._most_in_a_step, self._shared.backwards - self._at_last_update)
        self._at_last_update = self._shared.backwards
        if not self._shared.open_updates and (training := self._trainings.get(optimizer)):
            training.stepped(optimizer)

    def _adopted(self, parent: nn.Module, _: str, child: nn.Module | None) -> None:
        for training in self._all() if child is not None else ():
            training.changes.adopted(parent, child)
