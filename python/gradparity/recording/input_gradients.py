"""The gradient that a module gives its input, apart from what the input's other uses give it.

A node that is put in the graph would change the order of autograd's sums, and so the job's bits. This only listens at
the module's own nodes.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .rows import named_tensors


@dataclass(frozen=True)
class InputGradHook:
    """A module's first input that needs a gradient, as it was when the module began."""

    tensor: Tensor
    edge: tuple[Any, int]
    first_node: int  # later nodes are the module's

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> "InputGradHook | None":
        tensor = next((each for _, each in named_tensors("", [args, kwargs]) if each.requires_grad), None)
        if tensor is None or not torch.is_grad_enabled():
            return None
        edge = get_gradient_edge(tensor)
        return InputGradHook(tensor, (edge.node, edge.output_nr), torch._C._autograd._get_sequence_nr())

    def listen(self, outputs: Iterable[Tensor], on_term: Callable[[Tensor], None]) -> Iterator[Any]:
        """Yields the hooks' handles."""
        pending: list[Any] = [output.grad_fn for output in outputs]
        seen = set()
        while pending:
            node = pending.pop()
            if node is None or node in seen or node is self.edge[0] or node._sequence_nr() < self.first_node:
                continue
            seen.add(node)
            edges = node.next_functions
            pending += [following for following, _ in edges]
            if places := [i for i, (to, number) in enumerate(edges) if to is self.edge[0] and number == self.edge[1]]:
                yield node.register_hook(_hook(places, on_term))


def _hook(places: list[int], on_term: Callable[[Tensor], None]) -> Callable[..., None]:
    def hook(gradients: tuple[Tensor | None, ...], _: Any) -> None:
        for term in (gradients[place] for place in places):
            if term is not None:
                on_term(term)

    return hook
