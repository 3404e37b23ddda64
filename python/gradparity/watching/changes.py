"""Notices that other parameters are trained, or that the optimizer's groups or the model's wrappers have changed."""

import weakref
from collections.abc import Hashable

from torch import nn
from torch.optim import Optimizer

from ..model.modules import Named, all_modules

_MEMORY = 16  # steps for which a state counts as known, so that one that comes round in turn is no change


class ModelChanges:
    """Its references are weak, and to modules alone: a tensor that has one cannot be swapped."""

    def __init__(self) -> None:
        self._everything: list[weakref.ref[nn.Module]] = []  # of the process
        self._outermost: list[weakref.ref[nn.Module]] = []
        self._holders: list[weakref.ref[nn.Module]] = []  # of parameters
        self._ids: set[int] = set()
        self._adoptions = 0
        self._has_updated = False
        self._last_seen: dict[Hashable, int] = {}

    def modules_around(self, called: nn.Module) -> list[nn.Module]:
        """Listing the process's modules takes as long as a garbage collection, so the list is kept."""
        known = [module for each in self._everything if (module := each()) is not None]
        if not any(module is called for module in known):
            known = all_modules()
            self._everything = list(map(weakref.ref, known))
        return known

    def follow(self, modules: list[Named], index: int) -> None:
        """The model as a sampled step has found it."""
        self._outermost = [weakref.ref(named.module) for named in modules if not named.name]
        self._holders = [weakref.ref(named.module) for named in modules if named.module._parameters]
        self._ids = {id(named.module) for named in modules}
        self._last_seen[self._state_of_model()] = index

    def holds(self, tensors: set[int]) -> bool | None:
        """Whether the model has a parameter with one of these ids; None until it has been found."""
        found = (id(tensor) for module in self._live_holders() for tensor in module._parameters.values())
        return not tensors.isdisjoint(found) if self._outermost else None

    def adopted(self, parent: nn.Module, child: nn.Module | None) -> None:
        """A module is about to become another's child: the model a wrapper's, or a new part the model's."""
        is_wrapped = any(each() is child for each in self._outermost)
        if is_wrapped or (id(parent) in self._ids and child is not None and next(child.parameters(), None) is not None):
            self._adoptions += 1
            self._everything = []

    def are_new(self, optimizer: Optimizer | None, number: int, index: int) -> bool:
        """After an update. `number` tells that optimizer from the others."""
        groups = tuple(len(group["params"]) for group in optimizer.param_groups) if optimizer else None
        if optimizer and not self._has_updated:  # a loss scaler may have skipped the first steps
            self._last_seen[number, groups], self._has_updated = index, True
        states = [self._state_of_model(), *([(number, groups)] if optimizer else [])]
        is_new = any(self._last_seen.get(state, -_MEMORY) + _MEMORY <= index for state in states)
        self._last_seen |= dict.fromkeys(states, index)
        if is_new:
            self._last_seen = {state: at for state, at in self._last_seen.items() if at + _MEMORY > index}
        return is_new

    def _live_holders(self) -> list[nn.Module]:
        return [module for each in self._holders if (module := each()) is not None]

    def _state_of_model(self) -> int:
        tensors = (tensor for module in self._live_holders() for tensor in module._parameters.values())
        trained = [id(tensor) for tensor in tensors if tensor is not None and tensor.requires_grad]
        return hash((*trained, self._adoptions, *(each() is None for each in self._outermost)))
