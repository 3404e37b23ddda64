"""PyTorch's wrappers for activation checkpointing and offloading."""

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper

from .interface import Adapter


class CheckpointAdapter(Adapter):
    def wrapped_child(self, module: nn.Module) -> str | None:
        return "_checkpoint_wrapped_module" if isinstance(module, ActivationWrapper) else None
