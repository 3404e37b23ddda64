"""Saves each of the job's microbatches where it enters the step, so that a reference can compute it by itself."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..model.modules import Named, has_compiled_code, wrappers
from ..model.tensors import is_distributed
from ..recording.calls import Invocation
from ..recording.found_loss import Root
from ..recording.rows import named_tensors
from ..recording.step import Step
from .arguments import Arguments, Copy
from .batches import SaveBatches
from .generators import Generators
from .loss_watch import Key, LossWatch
from .outputs import Gradients, Sample, reaches_weights_directly, tensors_in, with_boundary
from .pin import Pin
from .tensor_files import has_room


@dataclass
class ModelCall:
    arguments: Arguments
    generators: Generators
    number: int  # among the rank's forward passes in this step
    sample: Sample = field(default_factory=Sample)
    gradients: list[Copy | None] = field(default_factory=list)  # of the outputs


@dataclass
class Microbatch:
    """All from the end of one backward pass to that of the next."""

    calls: list[ModelCall] = field(default_factory=list)
    loss_inputs: dict[Key, Copy] = field(default_factory=dict)
    root: Root = field(default_factory=lambda: Root(torch.zeros((), device="cpu")))
    loss_scale: float = 1
    checksum: Tensor | None = None  # of what it gave the parameters


def checksum_of(contributions: dict[str, Tensor]) -> Tensor:
    """One length for each parameter, so that none is lost beside a larger one."""
    return torch.tensor([float(contributions[name].norm()) for name in sorted(contributions)], dtype=torch.float64)


def are_same(own: Tensor, theirs: Tensor | None) -> bool:
    """Two checksums. Sketches of the same values differ by the order of their sums alone."""
    return theirs is not None and own.shape == theirs.shape and torch.allclose(own, theirs, 1e-9, 0)


def kinds_of(modules: list[Named]) -> list[str]:
    """The classes that take part in a pass. Where two runs have the same, autograd adds in the same order."""
    is_compiled = has_compiled_code(modules)  # DDP then cuts the graph at its buckets

    def only_passes_on(module: nn.Module) -> bool:
        if isinstance(module, DistributedDataParallel):
            return not is_compiled
        return len(wrappers(module)) == 1 and len(module._modules) == 1 and not module._parameters

    return sorted(type(named.module).__name__ for named in modules if not only_passes_on(named.module))


def read_microbatch(folder: Path, step: int, rank: int, number: int) -> Microbatch:
    """Its tensors are mapped, and so read only when they are used."""
    microbatch: Microbatch = torch.load(_path(folder, step, rank, number), weights_only=False, mmap=True)
    return microbatch


def _path(folder: Path, step: int, rank: int, number: int) -> Path:
    return folder / f"step{step}.rank{rank}.{number}.microbatch"


class SaveMicrobatches(Pin):
    """Where that cannot be done, the saved inputs say why, and the reference joins the ranks' batches."""

    def __init__(self, batches: SaveBatches, folder: Path) -> None:
        super().__init__(batches.run)
        self._inputs, self._folder = batches.inputs, folder
        self._begin_microbatch()

    def begin_step(self) -> None:
        self._begin_microbatch()
        self._inputs.obstacles.pop(self.run.start - 1, None)  # of a step that was passed over
        if self.run.session.mesh.size("pipeline") > 1:
            self._give_up("no rank of a pipeline has a whole microbatch")

    def before_model(self, invocation: Invocation) -> None:
        self._loss.close()
        if self._is_saving():
            args, kwargs = invocation.args, invocation.kwargs
            given = [tensor for _, tensor in named_tensors("", (args, kwargs))]
            if any(tensor.grad_fn is not None or is_distributed(tensor) for tensor in given):
                self._give_up("the model is given a tensor that is distributed, or that has a history")
            number = len(self._inputs.forwards.get(self.run.index, ()))
            self._open.calls.append(ModelCall(Arguments.pack(args, kwargs), Generators.take(), number))

    def after_model(self, invocation: Invocation) -> None:
        if self.run.session.mesh.size("context") > 1:  # which the first call may have shown
            self._give_up("no rank of a context axis has a whole microbatch")
        if (step := self.run.session.step) and step.batch.has_part_of_the_rows:
            self._give_up("no rank of the tensor axis has a whole microbatch")
        if self._is_saving():
            call = self._open.calls[-1]
            call.sample = Sample.of(invocation.output)
            invocation.output = with_boundary(invocation.output, functools.partial(self._keep_gradients, call))
            self._loss.open(tensors_in(invocation.output))

    def begin_backward(self, root: Tensor | None) -> None:
        self._loss.close()
        if not self._is_saving():
            return
        if root is None or not self._open.calls:
            self._give_up("a backward pass does not start from one loss, or does not follow a call of the model")
        elif self._loss.reads_other_ranks(root):
            self._give_up("the loss reads other ranks' outputs")
        elif reaches_weights_directly(root):
            self._give_up("the loss reaches trained weights other than through what the model returns")

    def end_backward(self) -> None:
        step, own, index = self.run.session.step, self._open, self.run.index
        self._begin_microbatch()
        if step is None or step.found_loss is None or not self._is_saving():
            return
        number = self._inputs.microbatches.get(index, 0)
        own.root = step.found_loss.roots[-1] or own.root
        own.loss_scale, own.checksum = step.loss_scale, checksum_of(step.contributions.latest)
        size = sum(copy.values.nbytes for call in own.calls for copy in call.gradients if copy)
        if not has_room(self._folder, size * step.mesh.size("data")):
            return self._give_up("the disk of --out has no room for the gradients of the model's outputs")
        torch.save(own, _path(self._folder, index, step.mesh.rank, number))
        self._inputs.microbatches[index] = number + 1

    def before_update(self, optimizer: Optimizer) -> None:
        self._loss.close()
        if self._is_saving() and self.run.index not in self._inputs.microbatches:
            self._give_up("a step has no backward pass outside the model's call")

    def end_step(self, step: Step) -> dict[str, object]:
        mesh = step.mesh
        self._inputs.tokens[self.run.index] = step.found_loss.terms() if step.found_loss else []
        self._inputs.kinds = kinds_of(step.modules)
        self._inputs.is_cut = mesh.size("tensor") > 1 or any(axis.experts for axis in mesh.axes)
        self._inputs.model_reads_other_rows |= step.trace.model_reads_other_rows
        return {}

    def _is_saving(self) -> bool:
        """The ranks of a tensor axis have the same microbatch."""
        return not self._inputs.obstacles and self.run.session.mesh.index("tensor") == 0

    def _give_up(self, why: str) -> None:
        if self.run.is_recorded:
            self._inputs.obstacles.setdefault(self.run.index, why)

    def _begin_microbatch(self) -> None:
        self._open, self._loss = Microbatch(), LossWatch(self._keep_input)

    def _keep_input(self, key: Key, tensor: Tensor) -> Tensor:
        self._open.loss_inputs[key] = Copy.of(tensor)
        return tensor

    @staticmethod
    def _keep_gradients(call: ModelCall, gradients: Gradients) -> Gradients:
        call.gradients = [None if gradient is None else Copy.of(gradient) for gradient in gradients]
        return gradients
