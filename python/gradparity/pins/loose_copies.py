"""Finds the copies of a model's weights that are no module: a list or a dictionary of tensors."""

import gc
from collections import OrderedDict
from collections.abc import Iterator

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from ..model.mesh import Mesh
from ..model.optimizers import held_tensors
from ..model.tensors import byte_range, part_of
from .tensor_files import Keyed

_HOLDERS = (list, dict, OrderedDict)

Holder = list[Tensor] | dict[object, Tensor]


def loose_copies(model: nn.Module, others: list[nn.Module], optimizers: list[Optimizer]) -> list[Holder]:
    """Each has the shapes of the weights, of the trained ones, or of the state dict, in their order.

    Tensors of the other modules are not counted, nor those of an optimizer, which may be this rank's alone to update.
    """
    weights = list(nn.Module.parameters(model))
    trained = [weight for weight in weights if weight.requires_grad]
    state = list(_state_of(model))
    kinds = (weights, trained, state, [tensor for tensor in state if tensor.is_floating_point()])
    shapes = {tuple(tensor.shape for tensor in kind) for kind in kinds if len(kind) > 1}
    taken: list[object] = [*state, *(tensor for module in others for tensor in _state_of(module))]
    taken += [each for own in optimizers for each in (*held_tensors(own), *tree_leaves(list(own.state.values())))]
    taken += [each for weight in trained for each in (weight.grad, getattr(weight, "main_grad", None))]
    counts, in_use = set(map(len, shapes)), _memory_of([each for each in taken if isinstance(each, Tensor)])
    found: dict[frozenset[int], Holder] = {}
    for holder in gc.get_objects():
        if type(holder) in _HOLDERS and len(holder) in counts:
            tensors = _tensors_in(holder)
            if all(issubclass(type(each), Tensor) for each in tensors) and tuple(t.shape for t in tensors) in shapes:
                memory = _memory_of(tensors)
                if memory and memory.isdisjoint(in_use):
                    found.setdefault(memory, holder)
    return list(found.values())


def parts_in(holder: Holder, mesh: Mesh) -> Keyed:
    """By their places in it."""
    for place, tensor in enumerate(_tensors_in(holder)):
        if isinstance(tensor, Tensor):
            yield str(place), part_of(tensor, mesh)


def _tensors_in(holder: Holder) -> list[Tensor]:
    return list(holder.values() if isinstance(holder, dict) else holder)


def _state_of(module: nn.Module) -> Iterator[Tensor]:
    """As `state_dict` would give it, whose hooks may call a collective."""
    buffers = (each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set)
    yield from (tensor for tensor in (*module._parameters.values(), *buffers) if tensor is not None)
    for child in module._modules.values():
        yield from _state_of(child) if child is not None else ()


def _memory_of(tensors: list[Tensor]) -> frozenset[int]:
    return frozenset(span.start for span in map(byte_range, tensors) if span)
