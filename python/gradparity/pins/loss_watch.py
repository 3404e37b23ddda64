"""Follows the loss's own code, from the model's outputs to the backward pass.

The tensors that this code combines with those outputs are the loss's inputs: labels, masks, advantages or a teacher's
outputs. They are found here, wherever they came from.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..model.tensors import is_distributed
from ..recording.lines import call_site
from ..recording.operators import eager

Key = tuple[str, int, str, int]  # a file, a line, a function, and the number of the input among those
OnCall = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any], Any], None]

_COLLECTIVES = ("torch.distributed", "torch._ops._c10d", "torch._ops.c10d")
_IN_PLACE_COLLECTIVES = ("all_reduce", "broadcast", "reduce")
_SIZES = ("size", "__len__", "numel", "nelement")


class LossWatch(TorchFunctionMode):
    """Of one microbatch. `on_input` returns the tensor to use, and `on_call` is told of each call on the outputs."""

    def __init__(self, on_input: Callable[[Key, Tensor], Tensor], on_call: OnCall | None = None) -> None:
        super().__init__()
        self._on_input, self._on_call = on_input, on_call
        self._derived = WeakIdKeyDictionary()  # from the outputs: whether by way of a collective
        self._counts: Counter[tuple[str, int, str]] = Counter()
        self._is_open = False
        self.sizes: set[int] = set()  # that the code has read off any tensor

    def open(self, outputs: Iterable[Tensor]) -> None:
        """It goes below the job's own modes, which each remove the topmost as they end."""
        self._derived.update((tensor, False) for tensor in outputs)
        self._is_open = True
        others = _take_other_modes()
        devices = [mode for mode in others if isinstance(mode, DeviceContext)]
        for mode in (*devices, self, *(mode for mode in others if mode not in devices)):
            torch._C._push_on_torch_function_stack(mode)

    def close(self) -> None:
        """Within a call that passed through it, as `loss.backward()` does, it only falls silent."""
        self._is_open = False
        for mode in _take_other_modes():
            torch._C._push_on_torch_function_stack(mode)

    def reads_other_ranks(self, loss: Tensor) -> bool:
        """Whether outputs reach it by way of a collective."""
        return bool(self._derived.get(loss))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or not self._is_open:
            return function(*args, **(kwargs or {}))
        return self._follow(function, args, kwargs or {})

    @eager
    def _follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        derived = [tensor for tensor in given if self._is_derived(tensor)]
        name = getattr(function, "__name__", "")
        if name in _SIZES or getattr(function, "__self__", None) is torch._C.TensorBase.shape:
            size = function(*args, **kwargs)
            self.sizes.update(each for each in (size if isinstance(size, tuple) else [size]) if isinstance(each, int))
            return size
        if not derived or name == "backward":
            return function(*args, **kwargs)
        is_collective = (getattr(function, "__module__", None) or "").startswith(_COLLECTIVES)
        in_place = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and name[0] != "_")
        changed = given[: in_place or name in _IN_PLACE_COLLECTIVES]
        changed += [tensor for tensor in given if is_collective and not self._is_derived(tensor)]
        is_shared = is_collective or any(self._derived.get(tensor) for tensor in derived)

        def supplied(tensor: Tensor) -> Tensor:
            is_own = self._is_derived(tensor) or any(tensor is each for each in changed)
            if is_own or not tensor.ndim or isinstance(tensor, nn.Parameter) or is_distributed(tensor):
                return tensor
            site = (*call_site(), name)
            self._counts[site] += 1
            return self._on_input((*site, self._counts[site]), tensor)

        if len(derived) < len(given):
            args, kwargs = tree_map_only(Tensor, supplied, (args, kwargs))
        result = function(*args, **kwargs)
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)] + changed
        self._derived.update((tensor, is_shared) for tensor in made)
        if self._on_call and made and not is_collective:
            self._on_call(function, args, kwargs, result)
        return result

    def _is_derived(self, tensor: Tensor) -> bool:
        return tensor in self._derived or tensor.grad_fn is not None


def _take_other_modes() -> list[Any]:
    """Empties the stack of modes, and returns those that are the job's, the lowest first."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    return [mode for mode in reversed(modes) if not isinstance(mode, LossWatch)]
