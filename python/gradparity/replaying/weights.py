"""Gives the unsharded model the weights and buffers with which a captured step began."""

import torch
from torch import Tensor, nn

from ..capture.reader import RankFile, assemble, keys_of
from ..errors import InputError
from ..model.modules import walk
from ..model.parameters import find_buffers, find_parameters


def load_weights(model: nn.Module, files: list[RankFile], dtype: torch.dtype | None) -> None:
    modules = walk(model)
    folder = files[0].path.parent
    parameters = {parameter.name: parameter.tensor for parameter in find_parameters(modules)}
    captured = keys_of(files, "param")
    if missing := [name for name in parameters if name not in captured]:
        example = f"its parameters are named like {captured[0]}" if captured else "record with param/* included"
        raise InputError(f"{folder} lacks param/{missing[0]}, which the model has; {example}")
    buffers = set(keys_of(files, "buffer"))
    for kind, tensors in (("param", parameters), ("buffer", find_buffers(modules))):
        for name, tensor in tensors.items():
            values = tensor.data
            if kind == "param" or name in buffers:
                values = assemble(files, f"{kind}/{name}")
                values = torch.view_as_complex(values) if tensor.is_complex() else values
            if values.shape != tensor.shape:
                shapes = f"{list(values.shape)}, but the model's has {list(tensor.shape)}"
                raise InputError(f"{folder}: {kind}/{name} has the shape {shapes}")
            # A buffer keeps the model's dtype, so that a cast in the candidate still shows.
            tensor.data = moved(values, tensor.device, dtype or (tensor.dtype if kind == "buffer" else None))


def moved(values: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    return values.to(device, dtype if dtype and values.is_floating_point() else values.dtype, copy=True)
