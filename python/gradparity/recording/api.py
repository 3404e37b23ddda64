"""`record`: writes captures from a training loop that is left as it is."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from ..capture.files import WHOLE_MODEL
from ..capture.patterns import Patterns
from ..capture.precision import check_precision
from ..errors import InputError, RecordingError
from ..model.mesh import MeshOption
from ..model.optimizers import unwrap_optimizers
from ..model.parameters import Placement
from ..model.sharded import ShardedModel
from ..model.stages import as_one_model
from ..model.tensors import is_pending, part_of
from .context import ORDERS
from .destination import NewDestination
from .events import Events
from .hooks import Hooks
from .losses import check_scalar, scalar
from .options import Options
from .session import Session

_active = threading.Lock()  # the patches are the process's


class Recording:
    """What `record` returns. It records while its `with` block runs."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._state = "new"

    @property
    def folder(self) -> Path:
        return self._session.destination.folder

    @property
    def done(self) -> bool:
        """Whether the last step that was asked for has been updated, so that the loop may stop."""
        return self._session.is_complete()

    def __enter__(self) -> "Recording":
        self.open()
        return self

    def open(self) -> Events:
        """For a caller that has no `with` block, and ends the session itself."""
        if self._state != "new":
            raise InputError("a recording runs once; call record again")
        if not _active.acquire(blocking=False):
            raise InputError("another recording is under way in this process; end its `with` block first")
        hooks = Hooks(self._session)
        try:
            self._session.start(hooks.remove)
            hooks.install()
        except BaseException:
            hooks.remove()
            _active.release()
            raise
        self._state = "open"
        return hooks.events

    def __exit__(self, _: type | None, error: BaseException | None, __: TracebackType | None) -> None:
        self._state = "closed"
        try:
            self._session.finish(error)
        finally:
            _active.release()

    def log(
        self,
        *,
        loss: Tensor | float | None = None,
        tokens: Tensor | float | None = None,
        grad_norm: Tensor | float | None = None,
        max_norm: float | None = None,
        **inputs: Tensor,
    ) -> None:
        """Adds what the recorder cannot see to the step whose forward pass ran last.

        `loss` is this rank's own, without a loss scale, and `tokens` the number of terms in it; with accumulation,
        log them for each microbatch or once for the step. `grad_norm` and `max_norm` belong to a hand-written clip.
        Any other name is a tensor of the batch that the model is not given, as in `labels=labels`.
        """
        self._check_open("log")
        for name, value in inputs.items():
            if not isinstance(value, Tensor):
                raise InputError(f"log: {name} is not loss, tokens, grad_norm or max_norm, so it must be a tensor")
        given = {"loss": loss, "tokens": tokens, "grad_norm": grad_norm, "max_norm": max_norm}
        numbers = {name: value for name, value in given.items() if value is not None}
        session = self._session
        if session.is_over:
            return
        for name, number in numbers.items():
            check_scalar(name, number)
        session.guarded(self._log)(numbers, inputs)

    def before_clipping(self, max_norm: float | None = None) -> None:
        """Takes the gradients now. For a clip that the recorder cannot recognise, such as a fused kernel."""
        self._check_open("before_clipping")
        self.log(max_norm=max_norm)
        if step := self._session.step:
            self._session.guarded(step.before_own_clip)()

    def _log(self, numbers: dict[str, Any], inputs: dict[str, Tensor]) -> None:
        session = self._session
        session.prepare_for_log({*numbers, *inputs})
        step = session.step
        if step is None:
            return
        for name, tensor in inputs.items():
            step.batch.add_logged(name, tensor)
        if "loss" in numbers:
            step.losses.logged.append(scalar(numbers["loss"]))
            if is_pending(numbers["loss"]):
                step.loss_partial = dict(part_of(numbers["loss"], session.mesh).layout.partial)
        if "tokens" in numbers:
            step.losses.tokens.append(scalar(numbers["tokens"]))
        if "grad_norm" in numbers and not is_pending(numbers["grad_norm"]):
            step.clips.logged_norm = scalar(numbers["grad_norm"])
            step.clips.by_hand.saw_norm = True
        if "max_norm" in numbers:
            step.declare_threshold(float(numbers["max_norm"]))

    def _check_open(self, method: str) -> None:
        if self._state != "open":
            raise RecordingError(f"call {method} inside the `with` block: the capture is written when that ends")


def record(
    folder: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    steps: int = 1,
    start: int = 0,
    include: str | Iterable[str] = "*",
    exclude: str | Iterable[str] = (),
    activations: bool | str | Iterable[str] = False,
    overwrite: bool = False,
    mesh: MeshOption = None,
    roles: Mapping[str, str] | None = None,
    placement: Placement | None = None,
    precision: Mapping[str, Any] | None = None,
    data_reduction: Literal["avg", "sum"] | None = None,
    row_dim: int = 0,
    sketch: bool = False,
    balance: bool = True,
    positions: Literal["contiguous", "zigzag"] | None = None,
) -> Recording:
    """Records `steps` optimizer steps of the loop in the `with` block, after letting `start` of them pass.

    Args:
        folder: Where the capture goes. Every rank names the same one.
        model: As the loop calls it, wrappers included; or a list of this rank's pipeline stages.
        optimizer: One or several. Without it, any optimizer that holds the model's parameters ends a step.
        include, exclude: Patterns over keys, such as "grad/*".
        activations: Patterns over module names, or True for all: record their outputs and those outputs' gradients.
        overwrite: Delete an earlier capture in the folder, where the default is to refuse.
        mesh: A DeviceMesh, or process groups by axis name, for axes that no wrapper shows. {} records this process
            alone.
        roles: "data", "tensor", "pipeline", "context" or "expert" by axis name, where the recorder cannot tell.
        placement: For tensors sharded by hand: `placement(name, tensor)` returns a Split, a Block or None.
        precision: What the run is meant to use, in place of what is found, as in {"reduce": "fp32"}.
        data_reduction: Whether the ranks' losses and gradients are averaged, the default, or summed.
        row_dim: The dimension of the batch's rows, in inputs and activations.
        sketch: Keep a few KiB of each tensor in place of its values, so that the capture does not grow with the model.
        balance: Sketch what autograd produces for each parameter, by which `inspect` judges the run with no reference.
        positions: The order in which a context axis cuts each row, unless the model's position ids show it.
    """
    if not isinstance(folder, (str, os.PathLike)):
        raise InputError(f"the first argument is the capture's folder, not a {type(folder).__name__}")
    parts: Sequence[Any] = model if isinstance(model, (list, tuple)) else [model]
    if not parts or not all(isinstance(part, nn.Module) for part in parts):
        raise InputError(f"model must be one nn.Module or a list of this rank's stages, not a {type(model).__name__}")
    if positions not in (None, *ORDERS):
        raise InputError(f"positions must be 'contiguous' or 'zigzag', not {positions!r}")
    for name, value, least in (("steps", steps, 1), ("start", start, 0), ("row_dim", row_dim, 0)):
        if not isinstance(value, int) or value < least:
            raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    for name, flag in (("sketch", sketch), ("balance", balance)):
        if not isinstance(flag, bool):
            raise InputError(f"{name} must be True or False, not {flag!r}")
    if data_reduction not in (None, "avg", "sum"):
        raise InputError(f"data_reduction must be 'avg' or 'sum', not {data_reduction!r}")
    if not (mesh is None or isinstance(mesh, (DeviceMesh, Mapping))):
        raise InputError(f"mesh must be a DeviceMesh or a dict of process groups, not a {type(mesh).__name__}")
    if not (placement is None or callable(placement)):
        raise InputError("placement must be a function of a name and a tensor")
    options = Options(
        include=Patterns("include", include).of_keys(),
        exclude=Patterns("exclude", exclude).of_keys(),
        activations=Patterns("activations", "*" if activations is True else activations or ()),
        precision=check_precision(precision or {}),
        data_reduction=data_reduction,
        row_dim=row_dim,
        placement=placement,
        sketch=sketch,
        balance=balance,
        positions=positions,
        roles=tuple(roles or ()),
    )
    sharded = ShardedModel(as_one_model(parts), mesh, roles or {}, placement)
    destination = NewDestination(Path(folder).absolute(), overwrite)
    optimizers = unwrap_optimizers(optimizer)
    return recording_of(Session(destination, sharded, optimizers, range(start, start + steps), options))


def recording_of(session: Session) -> Recording:
    """Raises InputError if its options leave nothing to record."""
    options = session.options
    if not any(p.tensor.requires_grad and options.wants(f"grad/{p.name}") for p in session.parameters):
        trained = [f"grad/{p.name}" for p in session.parameters if p.tensor.requires_grad]
        raise InputError(
            f"include and exclude leave no gradient to record; keys look like {trained[0]}"
            if trained
            else "no parameter of the model requires a gradient"
        )
    if unmatched := options.activations.unmatched(named.name or WHOLE_MODEL for named in session.modules):
        raise InputError(f"activations: no module is named like {unmatched[0]!r}; see model.named_modules()")
    return Recording(session)
