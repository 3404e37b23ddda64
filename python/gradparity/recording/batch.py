"""Collects a step's inputs and activations over its microbatches."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.files import WHOLE_MODEL
from ..capture.layout import Layout
from ..capture.sketch import Sketch, is_for_sketching, sketches_of
from ..model.mesh import Mesh
from ..model.parameters import ask
from ..model.tensors import (
    Part,
    TensorTypes,
    UnreadableError,
    as_real,
    is_distributed,
    local_of,
    on_host,
    part_of,
    readable,
    traced_layout,
)
from ..registry import active, first
from .calls import Call, Plan
from .context import Cut, find_cut, length_of
from .options import Options
from .positions import Positions
from .rows import count_rows, gradient_layout, is_count, join_rows, named_tensors, shared_rows

Item = tuple[str, Part, dict[str, Any]]  # a key, its values, and further fields of its entry
Output = Part | list[Sketch]  # whole, or row by row


class Batch:
    """`left_out` receives the reason for each key that cannot be recorded."""

    def __init__(self, mesh: Mesh, options: Options, wants: Callable[[str], bool], left_out: dict[str, str]) -> None:
        self.forwards = 0
        self.has_part_of_the_rows = False  # of those that a tensor axis computes with, which no entry can place
        self._mesh, self._options, self._wants, self._left_out = mesh, options, wants, left_out
        self.call = Call({})  # the last
        self._passes: Counter[int] = Counter()  # by stage
        self._stages: dict[str, int] = {}  # that records each key
        self._positions: Positions | None = None
        self._inputs: dict[str, list[Part]] = {}
        self._arguments: dict[str, list[Part]] = {}  # without rows, such as positions or a count
        self._logged: dict[str, list[Tensor]] = {}
        self._outputs: dict[str, dict[int, Output]] = {}  # by key and forward pass
        self._room = 0 if options.sketch else options.most_activation_bytes  # for whole ones

    def call_of(self, inputs: dict[str, Tensor], stage: int = 0) -> Call:
        """The forward pass that would begin with these inputs."""
        dim = self._options.row_dim
        length = length_of(inputs, dim)
        cut = find_cut(inputs, self._mesh, length, self._options.positions)
        return Call(inputs, stage, self._passes[stage], count_rows(inputs, dim), length, cut)

    def begin_call(self, call: Call, plan: Plan) -> None:
        self.call, dim = call, self._options.row_dim
        self.forwards += 1
        self._passes[call.stage] += 1
        if self._options.pools_positions:
            found = Positions.of(call.inputs, call.rows, plan.spans, self._options.always_pools)
            found = found or (Positions(None) if plan.pools else None)
            self._positions = found and replace(found, numbers=call.cut.positions if call.cut else plan.numbers)
        for name, tensor in (plan.inputs or call.inputs).items():
            # What a later stage gets from the one before is no input of the model.
            if call.stage > 0 and (tensor.is_floating_point() or tensor.dtype == torch.bool):
                continue
            has_rows = tensor.is_nested or (tensor.ndim > dim and local_of(tensor).shape[dim] == call.rows)
            if self._stages.setdefault(f"input/{name}", call.stage) == call.stage:
                self._add_input(name, tensor, has_rows)

    def replace_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        """Records these in place of what the model was called with, which a replay may have cast."""
        self._inputs, self._arguments, self._logged = {}, {}, {name: [tensor] for name, tensor in inputs.items()}

    def add_logged(self, name: str, tensor: Tensor) -> None:
        """An input that the loop logged. One that the model was given as well is there already."""
        self._logged.setdefault(name, []).append(tensor.detach().clone())

    def _add_input(self, name: str, tensor: Tensor, has_rows: bool) -> None:
        if not self._wants(f"input/{name}"):
            return
        try:
            if tensor.is_nested:
                raise UnreadableError("it is a nested tensor")
            part = self._kept(part_of(tensor, self._mesh))
            if cut := self.call.cut:
                part = cut.place(part, self._options.row_dim if has_rows else None)
        except UnreadableError as error:
            self._left_out[f"input/{name}"] = str(error)
        else:
            (self._inputs if has_rows and not is_count(name) else self._arguments).setdefault(name, []).append(part)

    def add_output(self, name: str, output: Any, module: nn.Module | None = None) -> Callable[[Tensor], None] | None:
        """Keeps a module's first output. Returns the hook that keeps its gradient."""
        tensor = next((tensor for _, tensor in named_tensors("", output)), None)
        key, call, dim = f"activation/{name}", self.call, self._options.row_dim
        forward, self._stages[key] = call.number, call.stage
        if tensor is None:
            return None
        try:
            if forward in self._outputs.get(key, ()):
                raise UnreadableError("its module runs more than once in a forward pass")
            known = first(
                adapter.output_layout(module, tensor, self._mesh)
                for adapter in active(TensorTypes)
                if module is not None
            )
            # A model's output is no term of a sum, and a shard's shape will tell. Its gradient may well be a term.
            unplaced = name == WHOLE_MODEL and self._known_layout(key, tensor) is None
            layout, own_dim = known or (
                Layout.whole(tensor.shape) if unplaced else self._output_layout(key, tensor),
                dim,
            )
            # A later stage's inputs need not show the rows.
            rows = tensor.ndim > own_dim and local_of(tensor).shape[own_dim]
            if not rows or (rows != call.rows and not (known and call.stage > 0)):
                raise UnreadableError(f"its dimension {own_dim} is not the batch dimension")
            kept_as = partial(self._kept_output, own_dim, self._positions, call.cut)
            self._outputs.setdefault(key, {})[forward] = kept_as(
                shared_rows(Part(local_of(tensor), layout), own_dim, self._mesh)
            )
        except UnreadableError as error:
            self._left_out[key] = str(error)
            return None

        return None if unplaced else self._keeper(f"activation_grad/{name}", kept_as, layout)

    def add_input_gradient(self, name: str, tensor: Tensor) -> Callable[[Tensor], None] | None:
        """Returns the hook that keeps each term of the gradient which the module gives this input.

        Under a tensor axis, a plain input's gradient may be a shard or a term of a sum. It is kept as it is.
        """
        call, dim = self.call, self._options.row_dim
        if (
            tensor.is_nested
            or tensor.ndim <= dim
            or local_of(tensor).shape[dim] != call.rows
            or not self._options.wants(f"activation/{name}")
        ):
            return None
        is_placed = is_distributed(tensor) or self._mesh.size("tensor") == 1
        key = f"{'input_grad' if is_placed else 'local_grad'}/{name}"
        kept_as = partial(self._kept_output, dim, self._positions, call.cut, is_term=True)
        return self._keeper(key, kept_as, Layout.whole(tensor.shape))

    def _keeper(self, key: str, kept_as: Callable[[Part], Output], layout: Layout) -> Callable[[Tensor], None] | None:
        """A gradient may come in terms, as when several backward passes go through one forward pass."""
        forward, self._stages[key] = self.call.number, self.call.stage

        def keep(gradient: Tensor | None) -> None:
            if gradient is None:  # as a wrapper gives an output that the loss does not use
                return
            try:
                part = kept_as(Part(local_of(gradient), gradient_layout(gradient, layout, self._mesh)))
                # Keys are listed in the order in which they are complete.
                kept = self._outputs[key] = self._outputs.pop(key, {})
                kept[forward] = _added(kept[forward], part) if forward in kept else part
            except UnreadableError as error:
                self._left_out[key] = str(error)

        return keep if self._wants(key) else None

    def end_backward(self) -> None:
        """Sketches what had to wait for its further terms, and what was kept whole while there was room."""
        for kept in self._outputs.values():
            for forward, output in kept.items():
                if isinstance(output, Part):
                    kept[forward] = self._sketched(output) or replace(output, values=on_host(output.values))

    def inputs(self) -> Iterator[Item]:
        if self.has_part_of_the_rows:
            self._left_out["input/*"] = "each rank of the tensor axis has its own rows"
            return
        dim = self._options.row_dim
        for name in [name for name in self._logged if name not in self._inputs and name not in self._arguments]:
            for tensor in self._logged[name]:
                self._add_input(name, tensor, tensor.ndim > dim)
        fields = {"row_dim": dim} if dim else {}
        joined = {name: join_rows(parts, dim) for name, parts in self._inputs.items()}
        whole = {name: part for name, part in joined.items() if part is not None}
        if len(whole) == len(joined) and len({part.values.shape[dim] for part in whole.values()}) <= 1:
            yield from ((f"input/{name}", part, fields) for name, part in whole.items())
        else:
            # Rows are matched over all inputs together, so some without the others would mislead. A replay can
            # still use them.
            ragged = len({tuple(part.values.shape[dim] for part in parts) for parts in self._inputs.values()}) == 1
            if not ragged:
                self._left_out["input/*"] = "the inputs differ in their batch size"
            for name, parts in self._inputs.items():
                yield from ((f"input/{name}", part, fields) for part in parts if ragged)
                yield from ((f"microbatch/{index}/{name}", part, fields) for index, part in enumerate(parts))
        for name, (once, *rest) in self._arguments.items():
            if all(torch.equal(part.values, once.values) for part in rest):
                yield f"argument/{name}", once, {}

    def outputs(self, gradient_scale: float | None) -> Iterator[tuple[str, Output, dict[str, Any]]]:
        """Without a scale, as after an error, the gradients are incomplete and left out."""
        dim = self._options.row_dim
        self.end_backward()
        for key, parts in () if self.has_part_of_the_rows else self._outputs.items():
            kind, _, name = key.partition("/")
            follows = f"activation/{name}" if kind == "activation_grad" else key
            if {key, follows} & self._left_out.keys() or (kind != "activation" and gradient_scale is None):
                continue
            complete = len(parts) == self._passes[self._stages[key]]
            joined = _join([parts[index] for index in sorted(parts)], dim) if complete else None
            if joined is None:
                self._left_out[key] = "the microbatches differ in shape, or not all of them produced it"
                continue
            fields: dict[str, Any] = {"row_dim": dim} if dim else {}
            if kind != "activation" and gradient_scale != 1:
                fields["scale"] = gradient_scale
            yield key, joined, fields

    def _known_layout(self, key: str, tensor: Tensor) -> Layout | None:
        if is_distributed(tensor):
            return part_of(tensor, self._mesh).layout
        if self._mesh.size("tensor") == 1:
            return Layout.whole(tensor.shape)
        return ask(self._options.placement, key, tensor, self._mesh) or traced_layout(tensor, self._mesh)

    def _output_layout(self, key: str, tensor: Tensor) -> Layout:
        layout = self._known_layout(key, tensor)
        if layout is None:
            raise UnreadableError("it is not known how the tensor axes shard it")
        return layout

    def _kept_output(
        self, own_dim: int, positions: Positions | None, cut: Cut | None, part: Part, is_term: bool = False
    ) -> Output:
        dim = self._options.row_dim
        part = as_real(Part(part.values.movedim(own_dim, dim), part.layout.moved(own_dim, dim)))
        if positions and positions.fits(part.layout):
            part = positions.pool(part, self._mesh)
        elif cut and (self._options.always_pools or cut.dim_in(part.layout.shape, dim) is None):
            raise UnreadableError("it is not known how the context axis shards it")
        elif cut:
            part = cut.place(part, dim)
        self._room -= part.values.nbytes
        if is_term:
            return replace(part, values=readable(part.values).clone())
        return self._sketched(part) or self._kept(part)

    def _sketched(self, part: Part) -> list[Sketch]:
        """Empty for one that stays whole."""
        dim = self._options.row_dim
        is_due = self._room < 0 and is_for_sketching("activation", part.layout, dim)
        return sketches_of(readable(part.values), part.layout, dim) if is_due else []

    @staticmethod
    def _kept(part: Part) -> Part:
        part = as_real(part)
        return replace(part, values=on_host(part.values, copy=True))


def _added(first: Output, second: Output) -> Output:
    if isinstance(first, Part) and isinstance(second, Part) and first.layout == second.layout:
        return replace(first, values=first.values + second.values.to(first.values.device))
    raise UnreadableError("several backward passes produce it, and their parts are sketched or sharded differently")


def _join(outputs: list[Output], row_dim: int) -> Output | None:
    """None where the microbatches differ in more than their rows."""
    parts = [output for output in outputs if isinstance(output, Part)]
    if parts:
        return join_rows(parts, row_dim) if len(parts) == len(outputs) else None
    rows = [sketch for output in outputs if not isinstance(output, Part) for sketch in output]
    return rows if len({(*row.fields["shape"], row.fields["sketch"]["dtype"]) for row in rows}) == 1 else None
