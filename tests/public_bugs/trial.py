"""What a case is made of: its answer, and the trial that its function trains in."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import gradparity
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class Case:
    """A public report. The first finding about its broken run must have one of `causes`, and `axis` if that is set.

    Patterns in `at` must match the finding's module, or else each of its tensors. `rounding` is how far, relatively,
    a correct run's update of a tensor may lie from the reference's.
    """

    train: Callable
    causes: tuple
    at: tuple
    axis: str | None
    rounding: float

    @property
    def name(self):
        return self.train.__name__


def case(*causes, at=(), axis=None, rounding=1e-3):
    return lambda train: Case(train, causes, tuple(at), axis, rounding)


class Trial:
    """One process's part in one run of a case. The reference is the fixed code in a world of one."""

    def __init__(self, capture, broken=False, rank=0, world=1):
        self.capture, self.broken, self.rank, self.world = capture, broken, rank, world
        self.alone = world == 1
        self.changes = {}

    def mine(self, *batch):
        """This rank's rows of each tensor."""
        return [tensor.tensor_split(self.world)[self.rank] for tensor in batch]

    def sum(self, tensor, group=None):
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        if not self.alone:
            dist.all_reduce(tensor, group=group)
        return tensor

    def gather(self, tensor):
        """Every rank's tensor, in the ranks' order and without gradients."""
        tensor = tensor.detach().contiguous()
        if self.alone:
            return [tensor]
        parts = [torch.empty_like(tensor) for _ in range(self.world)]
        dist.all_gather(parts, tensor)
        return parts

    def mesh(self, axis):
        return init_device_mesh("cpu", (self.world,), mesh_dim_names=(axis,))

    def replicate(self, model, **options):
        return model if self.alone else DistributedDataParallel(model, **options)

    def shard(self, model, **options):
        if not self.alone:
            mesh = self.mesh("fsdp")
            for layer in model.layers:
                fully_shard(layer, mesh=mesh, **options)
            fully_shard(model, mesh=mesh, **options)
        return model

    def split(self, model, plan):
        return model if self.alone else parallelize_module(model, self.mesh("tp"), plan)

    @contextmanager
    def record(self, model, optimizer, activations=True, **options):
        """Captures the block. Apart from the capture, it keeps what the block added to each weight and buffer."""
        start = snapshot(model)
        with gradparity.record(self.capture, model, optimizer, activations=activations, **options) as recording:
            yield recording
        self.changes = {name: end - start[name] for name, end in snapshot(model).items()}


def snapshot(model):
    state = {}
    for name, tensor in model.state_dict().items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        state[name.removeprefix("module.")] = whole.to(torch.float64, copy=True)
    return state
