"""Reads from autograd's graph how a loss weighs its terms. It runs nothing, and so changes nothing."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from ..model.tensors import local_of
from .graph import kind_of

_MEAN, _SUM = 1, 2  # a loss function's `reduction`
_MOST_NODES = 1000
_UNCHANGED = ("ToCopy", "Clone", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "NanToNum")

Edge = tuple[Any, int]  # a node, and which of its outputs


@dataclass(frozen=True)
class Terms:
    """The terms that one reduction adds up, and their way into the loss."""

    kind: Literal["mean", "sum", "hidden"] = "hidden"  # the last is for a fused kernel, or compiled code
    divisors: tuple[float, ...] = ()  # after the reduction; a multiplier is there as its inverse
    mean_of: float = 1
    is_cross_entropy: bool = False
    node: int = -1  # its sequence number

    @property
    def share(self) -> float:
        """The factor with which each term enters the loss."""
        divisor = math.prod(self.divisors) * self.mean_of
        return 1 / divisor if divisor else math.inf


def reductions_of(loss: Tensor, nodes: dict[int, Any] | None = None) -> list[Terms]:
    """In the order in which the loss was written. `nodes` receives theirs, by number."""
    found = []
    pending: list[tuple[Edge, tuple[float, ...]]] = [((loss.grad_fn, loss.output_nr), ())]
    for _ in range(_MOST_NODES):
        if not pending:
            break
        (node, output), divisors = pending.pop()
        if node is None or not node.next_functions:
            continue
        if (onward := _linear_in(node, output)) and all(_elements(edge) == 1 for edge, _ in onward):
            pending += [(edge, divisors + more) for edge, more in reversed(onward)]
        else:
            found.append(_reduction(node, divisors))
            if nodes is not None:
                nodes[found[-1].node] = node
    return found


def main_terms(reductions: list[Terms], count: float | None) -> Terms:
    """The cross entropy's, or else the first. `count` is what the model was told to divide its loss by."""
    terms = next((each for each in reductions if each.is_cross_entropy), reductions[0] if reductions else Terms())
    # Mixup shares each term out between two labels.
    if (
        len(alike := [each for each in reductions if replace(each, divisors=terms.divisors, node=terms.node) == terms])
        > 1
    ):
        common = functools.reduce(operator.and_, (Counter(each.divisors) for each in alike))
        rest = sum(1 / math.prod((Counter(each.divisors) - common).elements()) for each in alike)
        terms = replace(terms, divisors=(*common.elements(), 1 / rest))
    if terms.kind == "hidden" and count and count not in terms.divisors:
        return replace(terms, divisors=(*terms.divisors, count))
    return terms


def _elements(edge: Edge) -> int:
    node, output = edge
    metadata = node._input_metadata[output]
    return 0 if metadata.is_nested_tensor else math.prod(metadata.shape)


def _saved(node: Any, name: str) -> float | None:
    """None for more than one number, and for one that only the job's own hook could unpack."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    value = getattr(node, f"_saved_{name}")
    return None if isinstance(value, Tensor) and value.numel() != 1 else float(_local(value))


def _local(value: Any) -> Any:
    return local_of(value) if isinstance(value, Tensor) else value


def _linear_in(node: Any, output: int) -> list[tuple[Edge, tuple[float, ...]]]:
    """The inputs that the node adds up, each with what it divides that by. Empty if it does anything else."""
    kind = kind_of(node)
    edges = [(place, edge) for place, edge in enumerate(node.next_functions) if edge[0] is not None]
    is_over_rows = kind == "Mean" and any(
        len(edge[0]._input_metadata[edge[1]].shape) for _, edge in edges
    )  # if only one
    if kind in ("Add", "Sub", "Rsub", "Neg", "Sum", "Mean", *_UNCHANGED) and not is_over_rows:
        return [(edge, ()) for _, edge in edges]
    if kind in ("Mul", "Div") and len(edges) == 1 and (kind == "Mul" or edges[0][0] == 0):
        place, edge = edges[0]
        number = _saved(node, "self" if place else "other")
        return [(edge, (abs(number if kind == "Div" else 1 / number),))] if number else []
    # Wrappers pass a model's outputs through functions of their own, to learn when the backward pass begins.
    if hasattr(node, "_forward_cls") and len(node._input_metadata) <= len(node.next_functions):
        return [(edge, ()) for place, edge in edges if place == output and _elements(edge) == 1]
    return []


def _reduction(node: Any, divisors: tuple[float, ...]) -> Terms:
    kind = kind_of(node)
    terms = Terms(divisors=divisors, is_cross_entropy=kind.startswith("NllLoss"), node=node._sequence_nr())
    how = {"Mean": _MEAN, "Sum": _SUM}.get(kind) or getattr(node, "_saved_reduction", None)
    edge = node.next_functions[0]
    if how == _SUM:
        return replace(terms, kind="sum", divisors=(*divisors, *_before_the_sum(edge)))
    if how != _MEAN or edge[0] is None or kind == "CtcLoss":
        return terms
    count = _saved(node, "total_weight") if terms.is_cross_entropy else _elements(edge)
    return terms if count is None else replace(terms, kind="mean", mean_of=count)


def _before_the_sum(edge: Edge) -> Iterator[float]:
    """What every term is divided by, as in `(losses * mask / count).sum()`."""
    while edge[0] is not None and kind_of(edge[0]) in ("Mul", "Div", "Neg", "Sum", *_UNCHANGED):
        inputs = [each for each in edge[0].next_functions if each[0] is not None]
        if len(inputs) != 1:
            return
        for _, divisors in _linear_in(*edge):
            yield from divisors
        edge = inputs[0]
