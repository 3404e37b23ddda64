"""Sketches what autograd produces for each parameter, before anything is accumulated or reduced."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..capture.fold import BUCKETS, add, fold
from ..capture.sketch import Folded, needs_fp64, place_of
from ..capture.writer import StepFile
from ..model.mesh import Mesh
from ..model.parameters import Parameter
from ..model.reshaping import Reshaping
from ..model.tensors import UnreadableError, as_real, readable
from .operators import eager

Guard = Callable[[Callable[..., None]], Callable[..., None]]


@dataclass
class _Contribution:
    """One block's, on its device."""

    sums: Tensor
    dtype: torch.dtype
    shape: torch.Size
    fields: dict[str, Any]
    added: int
    terms: int = 1
    shared: bool = False  # later microbatches add to it


def _last_microbatch(blocks: int, dtype: torch.dtype) -> int:
    """Later ones share its contribution. That keeps a parameter within 64 KiB, beside its six keys under Adam."""
    return 1 if blocks > 1 else 3 if needs_fp64(dtype) else 15


class Contributions:
    """Hooks are there only while a backward pass runs, so no forward pass or compiler ever meets one.

    With `accumulation_declared`, adding microbatches in a narrower dtype is not taken for the framework's design.
    """

    def __init__(self, file: StepFile, mesh: Mesh, accumulation_declared: bool, reshaping: Reshaping) -> None:
        self._reshaping = reshaping
        self._file, self._mesh, self._accumulation_declared = file, mesh, accumulation_declared
        self._hooks = ExitStack()
        self._microbatch, self._scale = 0, 1.0
        self._by_hand = False
        self._arriving: dict[str, list[_Contribution]] = {}
        self._open: dict[tuple[str, int, int], _Contribution] = {}  # by name, microbatch and block
        self._reached: set[str] = set()  # in this microbatch
        self._unreadable: set[str] = set()
        self._in_buffers: dict[str, list[Tensor]] = {}  # the sums of each block of a `main_grad`, as the pass began
        self._in_grads: dict[str, list[Tensor]] = {}  # likewise of a `grad`, which a kernel may take and add to
        self._left_to_autograd: set[str] = set()  # whose kernels have been seen not to
        self._lengths: dict[str, Tensor] = {}
        self.latest: dict[str, Tensor] = {}  # by name, the buckets of all that the last backward pass gave

    def watch(self, parameters: list[Parameter], microbatch: int, scale: float, guard: Guard) -> None:
        self.relabel(microbatch)
        self._scale, self.latest = scale, {}
        by_leaf: dict[int, tuple[Tensor, list[Parameter]]] = {}
        for parameter in parameters:
            if (leaf := parameter.leaf()) is not None and leaf.requires_grad and leaf.is_leaf:
                by_leaf.setdefault(id(leaf), (leaf, []))[1].append(parameter)
        self._in_buffers = {
            parameter.name: self._sums(parameter, buffer)
            for parameter in parameters
            if (buffer := _fused_buffer(parameter.tensor, True)) is not None
        }
        self._in_grads = {
            parameter.name: self._sums(parameter, leaf.grad)
            for leaf, members in by_leaf.values()
            for parameter in members
            if leaf.grad is not None and leaf.ndim > 1 and parameter.name not in self._left_to_autograd
        }
        arrive, count = eager(guard(self._arrive)), eager(guard(self._count))
        for leaf, members in by_leaf.values():
            self._hooks.callback(_hook_first(leaf, partial(arrive, leaf, members)))
            # `autograd.grad` runs the first hook too, but accumulates nothing.
            after = leaf.register_post_accumulate_grad_hook(partial(count, members))
            self._hooks.callback(after.remove)

    def relabel(self, microbatch: int, by_hand: bool = False) -> None:
        """`by_hand` says that the job takes this pass's gradients from `autograd.grad`, and adds them up itself."""
        if microbatch != self._microbatch:
            self._reached.clear()
        self._microbatch, self._by_hand = microbatch, by_hand

    def unwatch(self) -> None:
        self._hooks.close()
        self._arriving.clear()

    def write(self, before: float = math.inf) -> None:
        """Moves the contributions that no microbatch from `before` on can add to into the file."""
        for place in list(self._open):
            name, microbatch, _ = place
            own = self._open[place]
            if microbatch >= before or (math.isfinite(before) and own.shared):
                continue
            del self._open[place]
            counts = {"microbatch": microbatch, "terms": own.terms, "added": own.added}
            self._file.add_contribution(name, Folded(own.sums, own.dtype, own.shape, own.fields | counts))

    def are_zero(self) -> dict[str, bool]:
        """For each parameter that the step's backward passes have reached, whether they gave it nothing else."""
        own = list(self._lengths.values())
        lengths = torch.stack([each.to(own[0].device) for each in own]).tolist() if own else []
        return {name: length == 0 for name, length in zip(self._lengths, lengths, strict=True)}

    def forget(self, names: Iterable[str]) -> None:
        gone = set(names)
        self._open = {place: own for place, own in self._open.items() if place[0] not in gone}
        for name in gone:
            self._lengths.pop(name, None)
            self._file.drop_contributions(name)

    def _arrive(self, leaf: Tensor, members: list[Parameter], gradient: Tensor | None) -> None:
        if gradient is None:
            return
        joins = leaf.grad is not None and leaf.grad.dtype == gradient.dtype
        for parameter in members:
            name, buffer = parameter.name, _fused_buffer(parameter.tensor)
            if buffer is not None and name in self._in_buffers:
                self._arriving[name] = self._added_to(buffer, parameter, gradient)
                continue
            self._arriving[name] = self._sketches(parameter, gradient)
            before = self._in_grads.pop(name, None)
            if leaf.grad is not None:
                self._left_to_autograd.add(name)
            elif before:  # the kernel hands the sum so far back to autograd, as torchtitan's linear layers do
                _subtract(self._arriving[name], before)
            for new in self._arriving[name]:
                new.added += joins and (name in self._reached or not self._accumulation_declared)
        if self._by_hand:
            self._count(members, leaf)

    def _sketches(self, parameter: Parameter, gradient: Tensor) -> list[_Contribution]:
        try:
            part = as_real(parameter.contribution(gradient))
            part = replace(part, values=readable(part.values))
        except UnreadableError:
            self._unreadable.add(parameter.name)
            self.forget([parameter.name])
            return []
        # A wrapper sums the terms of a tensor axis as they are, before any cast.
        added = math.prod(self._mesh.places()[axis][0] for axis in part.layout.partial) - 1
        scale = {} if self._scale == 1 else {"scale": self._scale}
        return [
            _Contribution(fold(block, place_of(block, at)), block.dtype, block.shape, at | scale | {"key": key}, added)
            for key, piece in self._reshaping.parts([(f"grad/{parameter.name}", part)])
            for index, at in piece.layout.blocks()
            if (block := piece.values[index]).numel()
        ]

    def _sums(self, parameter: Parameter, values: Tensor) -> list[Tensor]:
        return [block.sums for block in self._sketches(parameter, values)]

    def _added_to(self, buffer: Tensor, parameter: Parameter, gradient: Tensor) -> list[_Contribution]:
        """The buffer now, less the buffer before. Autograd's gradient is a dummy, unless the weight is tied."""
        blocks, before = self._sketches(parameter, buffer), self._in_buffers[parameter.name]
        self._in_buffers[parameter.name] = [block.sums.clone() for block in blocks]
        _subtract(blocks, before)
        if getattr(parameter.tensor, "zero_out_wgrad", False):
            _add_terms(blocks, self._sums(parameter, gradient))
        return blocks

    def _count(self, members: list[Parameter], _: Tensor) -> None:
        for name in (parameter.name for parameter in members if parameter.name not in self._unreadable):
            blocks = self._arriving.pop(name, [])
            self._reached.add(name)
            for block, new in enumerate(blocks):
                self.latest[name] = self.latest.get(name, 0) + new.sums[:BUCKETS]
                self._lengths[name] = self._lengths.get(name, 0) + new.sums[BUCKETS:].sum()
                last = _last_microbatch(len(blocks), new.dtype)
                new.shared = self._microbatch >= last
                own = self._open.setdefault((name, min(self._microbatch, last), block), new)
                if own is not new:
                    add(own.sums, new.sums)
                    own.terms, own.added = own.terms + new.terms, own.added + new.added


def _add_terms(blocks: list[_Contribution], terms: list[Tensor]) -> None:
    for block, term in zip(blocks, terms, strict=True):
        add(block.sums, term)
        block.terms += 1


def _subtract(blocks: list[_Contribution], terms: list[Tensor]) -> None:
    for term in terms:
        term[:BUCKETS].neg_()
    _add_terms(blocks, terms)


def _fused_buffer(weight: Tensor, may_be: bool = False) -> Tensor | None:
    """The one into which a kernel has added the weight's gradient, as Megatron's do; or `may_be` about to."""
    is_fused = getattr(weight, "grad_added_to_main_grad", False) or (may_be and weight.ndim > 1)
    return getattr(weight, "main_grad", None) if is_fused else None


def _hook_first(leaf: Tensor, hook: Callable[[Tensor], None]) -> Callable[[], None]:
    """Puts it before the job's own hooks, which may scale or reduce the gradient. Returns what removes it."""
    handle = leaf.register_hook(hook)
    hooks = leaf._backward_hooks or {}
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    remove: Callable[[], None] = handle.remove
    return remove
