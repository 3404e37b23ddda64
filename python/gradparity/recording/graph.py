"""What autograd tells of its graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def kind_of(node: Any) -> str:
    return type(node).__name__.rstrip("0123456789").removesuffix("Backward")


def nodes_behind(tensors: Iterable[Tensor], ends_at: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Each node that their gradients would pass through, once. One for which `ends_at` holds is not entered."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen and not ends_at(node):
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]
