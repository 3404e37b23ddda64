"""Sees through the wrappers around a model's modules."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from typing import TypeVar

from torch import nn

from ..registry import AdapterPart, active, first

_M = TypeVar("_M")


@dataclass(frozen=True)
class Named:
    name: str  # as in the unwrapped model; a wrapper shares the name of what it wraps
    module: nn.Module
    compiled: bool  # its hooks would run inside compiled code


class Stages(nn.Module):
    """Several stages of a pipeline as one model. Each has the whole model's names, so none adds a prefix."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self._modules.update({str(index): part for index, part in enumerate(parts)})


def wrappers(module: nn.Module) -> list[nn.Module]:
    """The module and what it wraps, the innermost last."""
    label = first(adapter.wrapped_child(module) for adapter in active(Naming))
    inner = None if label is None else module._modules.get(label)
    return [module] if inner is None else [module, *wrappers(inner)]


def walk(model: nn.Module) -> list[Named]:
    """Every module once, parents first."""
    seen: set[int] = set()
    adapters = active(Naming)
    labels: dict[int, str] = {}

    def visit(name: str, module: nn.Module, parent: Named | None) -> Iterator[Named]:
        if id(module) in seen:
            return
        seen.add(id(module))
        compiled = any(adapter.is_compiled(module, parent.module if parent else None) for adapter in adapters)
        named = Named(name, module, compiled or bool(parent and parent.compiled))
        yield named
        wrapped = first(adapter.wrapped_child(module) for adapter in adapters)
        labels.update((id(inner), label) for adapter in adapters for inner, label in adapter.labels(module))
        for label, child in module._modules.items():
            if child is not None:
                same = label == wrapped or isinstance(module, Stages)
                yield from visit(name if same else join(name, labels.get(id(child), label)), child, named)

    return list(visit("", model, None))


def classes_of(modules: list[Named]) -> dict[str, list[str]]:
    """The modules' names by their class, which for a wrapper is that of what it wraps."""
    classes: dict[str, list[str]] = {}
    adapters = active(Naming)
    for name, module in {named.name: named.module for named in modules if named.name}.items():
        # A wrapper may also swap a module's class for a subclass that it makes on the spot.
        kinds = (kind for kind in type(module).__mro__ if not any(adapter.is_mixed_in(kind) for adapter in adapters))
        classes.setdefault(next(kinds).__name__, []).append(name)
    return classes


def of_type(modules: list[Named], kind: type[_M]) -> list[_M]:
    return [named.module for named in modules if isinstance(named.module, kind)]


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def layout_dependent(modules: list[Named], data_ranks: int) -> Iterator[str]:
    """Warnings about modules that compute something else under another layout on purpose."""
    training = [named for named in modules if named.module.training]
    for named in training:
        module = named.module
        rate = module.p if isinstance(module, nn.modules.dropout._DropoutNd) else None
        # Attention keeps its rate as a number.
        rates = (rate, *(vars(module).get(name) for name in ("dropout", "attention_dropout")))
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            yield (
                f"dropout is on, in {named.name or 'the model'} for one; inspect allows that, and "
                "gradparity check gives a reference the same masks, but no other two runs agree"
            )
            break
    for name in batch_norms(modules)[: data_ranks > 1]:
        yield f"{name} normalises over this rank's batch alone; use SyncBatchNorm, or eval() for a comparison"


def batch_norms(modules: list[Named]) -> list[str]:
    """The names of the modules that normalise over the rows that they are given."""
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    return [named.name for named in modules if isinstance(named.module, kinds) and named.module.training]


class Naming(AdapterPart):
    """How a framework wraps and renames modules."""

    def wrapped_child(self, module: nn.Module) -> str | None:
        """If the module is a wrapper, the label of the child that takes its name."""
        return None

    def labels(self, module: nn.Module) -> Iterable[tuple[nn.Module, str]]:
        """Modules at or below its children that the whole model labels otherwise, as where a stage counts from 0."""
        return ()

    def is_mixed_in(self, kind: type) -> bool:
        """Whether the class is one that the framework put in front of a module's own."""
        return False

    def is_compiled(self, module: nn.Module, parent: nn.Module | None) -> bool:
        """Whether compiled code begins here, so that no hook runs on the module or below it."""
        return False


def class_name(module: nn.Module) -> str:
    """Of what its wrappers hold."""
    return type(wrappers(module)[-1]).__name__


def has_compiled_code(modules: list[Named]) -> bool:
    return any(named.compiled for named in modules)


def all_modules() -> list[nn.Module]:
    """Of this process, but for those that are still being made."""
    return [module for module in instances_of(nn.Module) if "_modules" in vars(module)]


def instances_of(kind: type[_M]) -> list[_M]:
    """For objects that a framework keeps no list of. Only types count, as asking some for their class has effects."""
    everything = gc.get_objects()
    return list(compress(everything, map(issubclass, map(type, everything), repeat(kind))))  # with no loop in Python
