"""Finds the model that is being trained, at the call that begins its first step."""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..model.modules import Named, all_modules, walk
from ..model.optimizers import held_tensors, is_container
from ..model.parameters import find_parameters
from ..model.stages import Trainer, as_one_model
from ..patching import Patches, when_imported
from ..recording.rows import named_tensors
from ..registry import AdapterPart, active, dormant, first

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Finder:
    """Calls `found(model, called)` once. `called` is the part of the model whose call is the forward pass."""

    def __init__(
        self,
        found: Callable[[nn.Module, nn.Module], None],
        failed: Callable[[Exception], None],
        modules_around: Callable[[nn.Module], list[nn.Module]] = lambda _: all_modules(),
    ) -> None:
        """`modules_around(called)` lists the modules among which the model is looked for."""
        self._found, self._failed, self._modules_around = found, failed, modules_around
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._patches = Patches()
        self._methods = Patches()
        self._holds_weights: bool | None = None  # and not an engine's copies of them
        self._done = False
        self.called_early: set[int] = set()  # the ids of the modules that have run so far

    def add_optimizer(self, optimizer: Optimizer) -> None:
        is_first = not self._optimizers
        self._optimizers = [*(each for each in self._optimizers if each() is not None), weakref.ref(optimizer)]
        self._holds_weights = None
        if is_first:
            self._guarded(self._watch)
            for module, load in dormant().items():
                when_imported(module, partial(self._ask_later, load))

    def look_again(self) -> None:
        """At the call that begins the next step."""
        if self._done:
            self._done = False
            self.called_early.clear()
            self._guarded(self._watch)

    def stop(self) -> None:
        self._done = True
        self._patches.remove()
        self._methods.remove()

    def separate_optimizers(self, model: nn.Module) -> list[Optimizer]:
        """Several that share out the model's parameters, or else none."""
        own = set(map(id, model.parameters()))
        shares = [(each, own & set(map(id, held_tensors(each)))) for each in self._live() if not is_container(each)]
        shares = [(each, held) for each, held in shares if held]
        apart = sum(len(held) for _, held in shares) == len(set().union(*(held for _, held in shares)))
        return [each for each, _ in shares] if apart and len(shares) > 1 else []

    def _live(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    def _guarded(self, function: Callable[..., None], *args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            self._failed(error)

    def _watch(self) -> None:
        self._patches.wrap(nn.Module, "__call__", self._call)
        for adapter in active(Trainer):
            self._ask(adapter)

    def follow(self, module: nn.Module, name: str, call: Callable[..., Any]) -> None:
        """Has `call(method, again, args, kwargs, module)` make each direct call of that method, which no hook sees.

        A method other than `forward` is let go again if the step does not begin with one.
        """

        def around(method: Callable[..., Any], own: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or own is not module:
                return method(own, *args, **kwargs)
            has_data = name == "forward" or any(named_tensors("", (args, kwargs)))
            if not self._done and has_data and torch.is_grad_enabled():
                methods, self._methods = self._methods, Patches()
                self._guarded(self._consider, module)
                self._methods = self._methods if self._done else methods
            if not has_data:
                return method(own, *args, **kwargs)
            return call(partial(method, own), getattr(own, name), args, kwargs, own)

        (Patches() if name == "forward" else self._methods).wrap(
            type(module), name, around, traceable=name != "forward"
        )

    def _ask(self, adapter: AdapterPart) -> None:
        if isinstance(adapter, Trainer):
            adapter.find_model(lambda model: self._guarded(self._begin, model, model), self._patches)

    def _ask_later(self, load: Callable[[], AdapterPart], _: object) -> None:
        if not self._done:
            self._guarded(lambda: self._ask(load()))

    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.called_early.add(id(module))
        if not self._done and torch.is_grad_enabled() and torch.utils.data.get_worker_info() is None:
            self._guarded(self._consider, module)
        return call(module, *args, **kwargs)

    def _consider(self, called: nn.Module) -> None:
        if not any(parameter.requires_grad for parameter in called.parameters()):
            return
        held = {id(tensor): tensor for optimizer in self._live() for tensor in held_tensors(optimizer)}
        trained = not held.keys().isdisjoint(map(id, called.parameters()))
        if not trained and self._holds_weights:
            return  # a second model, which only its optimizer's neglect keeps frozen
        modules = self._modules_around(called)
        self._holds_weights = any(id(tensor) in held for module in modules for tensor in module._parameters.values())
        if stages := first(adapter.stages_beside(called) for adapter in active(Trainer)):
            self._begin(as_one_model(stages), called)
        elif trained or not self._holds_weights:
            roots = _roots(modules, called, list(held))
            roots += _holder_of_loose(roots, list(held.values())) if trained else []
            self._begin(roots[0] if len(roots) == 1 else nn.ModuleList(roots), called)

    def _begin(self, model: nn.Module, called: nn.Module) -> None:
        if not self._done:
            self.stop()
            self._found(model, called)


def outermost_around(tensors: list[torch.Tensor]) -> nn.Module | None:
    """The largest module that holds the first of them."""
    holders = [module for module in all_modules() if any(own is tensors[0] for own in nn.Module.parameters(module))]
    return max(holders, key=lambda module: len(list(module.modules())), default=None)


def other_passes(model: nn.Module) -> list[str]:
    """Its methods beside `forward` that use several trained parts, as an actor and a critic, and train none."""
    parts = {name for name, child in model.named_children() if any(p.requires_grad for p in child.parameters())}
    parts |= model._parameters.keys()
    kinds = (kind for kind in reversed(type(model).__mro__) if not kind.__module__.startswith("torch."))
    members = {name: member for kind in kinds for name, member in vars(kind).items()}
    used = {name: set(member.__code__.co_names) for name, member in members.items() if inspect.isfunction(member)}
    training = {"backward", "manual_backward", "step"}
    while more := {name for name, names in used.items() if names & training} - training:
        training |= more
    candidates = (name for name in used.keys() - training if name != "forward" and not name.startswith("__"))
    return sorted(name for name in candidates if len(used[name] & parts) > 1)


def _roots(modules: list[nn.Module], called: nn.Module, held: list[int]) -> list[nn.Module]:
    """The outermost module around the called one, and then those around whatever else the optimizers hold."""
    children = {id(child) for module in modules for child in module._modules.values()}
    tops = [(top, list(top.modules()), set(map(id, top.parameters()))) for top in modules if id(top) not in children]
    tops.sort(key=lambda top: -len(top[1]))
    chosen = [next(top for top in tops if any(module is called for module in top[1]))]
    for tensor in held:
        if not any(tensor in weights for _, _, weights in chosen):
            chosen += [top for top in tops if tensor in top[2]][:1]
    return [top for top, _, _ in chosen]


def _holder_of_loose(roots: list[nn.Module], held: list[torch.Tensor]) -> list[nn.Module]:
    """A module for the trained tensors that belong to none, such as a loss's temperature. No wrapper syncs those."""
    owned = {id(parameter) for root in roots for parameter in root.parameters()}
    # After an evaluation, a wrapper may have left gathered copies in their places.
    owned |= {id(parameter.tensor) for root in roots for parameter in find_parameters(walk(root))}
    loose: list[Any] = [each for each in held if id(each) not in owned and each.is_leaf and each.requires_grad]
    holder = nn.Module()
    holder._parameters.update({f"outside_the_model_{index}": tensor for index, tensor in enumerate(loose)})
    return [holder] if loose else []


def find_blocks(modules: list[Named]) -> list[str]:
    """The names of the members of the outermost lists of modules, where they have weights."""
    blocks: list[str] = []
    names = {id(named.module): named.name for named in modules}
    for named in modules:
        if isinstance(named.module, _CONTAINERS) and not any(
            f"{named.name}.".startswith(f"{block}.") for block in blocks
        ):
            members = [child for child in named.module.children() if next(child.parameters(), None) is not None]
            blocks += [names[id(child)] for child in members if named.name or isinstance(named.module, nn.Sequential)]
    return blocks
