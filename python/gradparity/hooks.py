"""Every hook and patch that a recording needs. Each reports to the session, and leaves the values alone."""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed.fsdp import FullyShardedDataParallel, _runtime_utils
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .modules import Named
from .operators import eager
from .optimizers import unwrap_optimizers
from .rows import named_inputs, named_tensors
from .session import Session, backward_root


class _ModuleHook:
    """Does nothing inside compiled code, so that no graph breaks, or in a copy of the model."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and self._function is not None:
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModuleHook, ()


class Hooks:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._undo = ExitStack()
        self._forwards = 0  # how deep inside the model's wrappers
        self._backwards = 0  # reentrant checkpoints nest them
        self._clips = 0
        self._updates = 0  # an optimizer may step another, or its own base class
        self._closure_open = False
        self._norm_type = 2.0
        self._update_count = 0
        self._roots = [named for named in session.modules if not named.name]

    def install(self) -> None:
        self._hook_modules()
        self._patch(torch.autograd, "backward", self._backward)
        # `clip_grad_norm_` looks these two up when it runs, however the loop imported it.
        for owner, prefix in ((clip_grad, "_"), (torch.nn.utils, "")):
            self._patch(owner, f"{prefix}get_total_norm", self._total_norm)
            self._patch(owner, f"{prefix}clip_grads_with_norm_", self._clip_with_norm)
        self._patch(torch.nn.utils, "clip_grad_value_", self._clip_value)
        self._patch(FullyShardedDataParallel, "clip_grad_norm_", self._fsdp1_clip)
        for scaler in (GradScaler, ShardedGradScaler):
            self._patch(scaler, "scale", self._scale)
            self._patch(scaler, "unscale_", self._unscale)
        self._patch(GradScaler, "step", self._scaler_step)
        self._patch(_fsdp_param_group, "foreach_reduce", functools.partial(self._reduce, lambda args: args[0]))
        for name in ("_reduce_grad", "_reduce_grad_no_shard"):
            self._patch(_runtime_utils, name, functools.partial(self._reduce, lambda args: [args[1]]))
        self._undo.callback(register_optimizer_step_pre_hook(eager(self._before_step)).remove)
        self._undo.callback(register_optimizer_step_post_hook(eager(self._after_step)).remove)

    def remove(self) -> None:
        self._undo.close()

    def _patch(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Replaces a function by `around(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        # Without its attributes, through which torch.compile would find the function inside a compiled one.
        @functools.wraps(original, updated=())
        def patched(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, name, eager(patched))
        self._undo.callback(setattr, owner, name, original)

    def _report(self, event: Callable[..., None], *args: Any) -> None:
        self._session.guarded(event)(*args)

    # The forward pass.

    def _hook_modules(self) -> None:
        def hook(function: Callable[..., None], *args: Any) -> _ModuleHook:
            return _ModuleHook(eager(self._session.guarded(functools.partial(function, *args))))

        watched: set[str] = set()
        for named in self._session.modules:
            module, handles = named.module, []
            if named.compiled:
                if not named.name and module._compiled_call_impl is not None:
                    self._patch(module, "_compiled_call_impl", functools.partial(self._compiled_call, module))
                continue
            if not named.name:
                handles.append(module.register_forward_pre_hook(hook(self._enter), prepend=True, with_kwargs=True))
                handles.append(module.register_forward_hook(hook(self._leave), always_call=True))
            # A module without parameters of its own has no precision to tell. FSDP1 hides a leaf's.
            if not named.name or module._parameters or not module._modules:
                handles.append(module.register_forward_pre_hook(hook(self._observe, named)))
            if named.name and named.name not in watched and self._session.options.activations.match(named.name):
                watched.add(named.name)  # the outermost wrapper of that name
                handles.append(module.register_forward_hook(hook(self._output, named.name)))
            for handle in handles:
                self._undo.callback(handle.remove)

    def _compiled_call(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._report(self._enter, module, args, kwargs)
        try:
            return call(*args, **kwargs)
        finally:
            self._report(self._leave)

    def _is_training(self) -> bool:
        """False for evaluation, for a checkpoint's second forward pass, and for a line search."""
        return torch.is_grad_enabled() and not self._backwards and (not self._updates or self._closure_open)

    def _enter(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._forwards:
            self._forwards += 1
        elif self._is_training():
            self._forwards = 1
            self._session.begin_forward()
            if step := self._session.step:
                inner = self._roots[-1]
                step.batch.begin_forward(named_inputs(inner.module, args, kwargs))
                step.precision.observe(inner.name, inner.module)

    def _leave(self, *_: Any) -> None:
        if self._forwards:
            self._forwards -= 1
            if not self._forwards and self._session.step:
                self._session.step.end_forward()

    def _observe(self, named: Named, module: nn.Module, _: Any) -> None:
        if not self._forwards and self._is_training():
            self._session.begin_forward()  # the loop calls `forward` itself, or the model's parts
        if self._session.step and (self._forwards or self._is_training()):
            self._session.step.precision.observe(named.name, module)

    def _output(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        step = self._session.step
        keep = step.batch.add_output(name, output) if step and self._forwards else None
        if keep is not None:
            tensor = next(tensor for _, tensor in named_tensors("", output))
            if tensor.requires_grad:
                handle = tensor.register_hook(eager(self._session.guarded(keep)))
                self._undo.callback(handle.remove)

    # The backward pass.

    def _backward(
        self, backward: Callable[..., None], tensors: Any, grad_tensors: Any = None, *a: Any, **k: Any
    ) -> None:
        outermost = self._is_outermost_backward()
        if outermost:
            self._report(self._session.begin_backward, lambda: backward_root(tensors, grad_tensors))
        self._backwards += 1
        try:
            backward(tensors, grad_tensors, *a, **k)
        finally:
            self._backwards -= 1
        if outermost:
            self._report(self._session.watch_gradients)

    def _is_outermost_backward(self) -> bool:
        return not self._backwards and not self._forwards and (not self._updates or self._closure_open)

    def _reduce(self, units: Callable[[Any], list[Any]], reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step = self._session.step
        with step.ledger.carrying(units(args)) if step else nullcontext():
            return reduce(*args, **kwargs)

    # Clipping.

    def _in_clip(self, call: Callable[[], Any]) -> Any:
        self._session.stop_watching_gradients()
        step = self._session.step
        if step and not self._session.updated:
            step.ledger.phase = "clip"
        self._clips += 1
        try:
            return call()
        finally:
            self._clips -= 1
            if not self._clips and not self._updates and not self._backwards and self._session.differentiated:
                self._report(self._session.watch_gradients)

    def _total_norm(
        self, total_norm: Callable[..., Tensor], tensors: Any, norm_type: Any = 2.0, *a: Any, **k: Any
    ) -> Any:
        self._norm_type = float(norm_type)
        if step := self._session.step:
            step.hand_clip.saw_norm = True
        return self._in_clip(lambda: total_norm(tensors, norm_type, *a, **k))

    def _clip_with_norm(
        self, clip: Callable[..., None], parameters: Any, max_norm: Any, total_norm: Tensor, *a: Any, **k: Any
    ) -> None:
        tensors = _listed(parameters)

        def call() -> Tensor:
            clip(tensors, max_norm, total_norm, *a, **k)
            return total_norm

        self._clip(tensors, call, max_norm, self._norm_type)

    def _fsdp1_clip(self, clip: Callable[..., Tensor], model: nn.Module, max_norm: Any, norm_type: Any = 2.0) -> Any:
        return self._clip(list(model.parameters()), lambda: clip(model, max_norm, norm_type), max_norm, norm_type)

    def _clip_value(self, clip: Callable[..., None], parameters: Any, *args: Any, **kwargs: Any) -> None:
        tensors = _listed(parameters)
        if step := self._session.step:
            self._report(step.before_value_clip, tensors)
        clip(tensors, *args, **kwargs)

    def _clip(self, tensors: list[Tensor], call: Callable[[], Tensor], max_norm: Any, norm_type: Any) -> Tensor:
        step = None if self._clips or self._backwards else self._session.step
        if step:
            self._report(step.begin_clip, tensors)
        norm: Tensor = self._in_clip(call)
        if step:
            self._report(lambda: step.end_clip(tensors, float(max_norm), float(norm_type), norm))
        return norm

    # Loss scaling.

    def _scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        def note() -> None:
            self._session.ensure_step(forward_has_run=True)
            if self._session.step:
                self._session.step.loss_scale = scaler.get_scale()

        scaled = scale(scaler, outputs)
        if scaler.is_enabled():
            self._report(note)
        return scaled

    def _unscale(self, unscale: Callable[..., None], scaler: GradScaler, optimizer: Optimizer) -> None:
        unscale(scaler, optimizer)
        if step := self._session.step:
            self._report(step.unscaled, optimizer)

    def _scaler_step(self, step: Callable[..., Any], scaler: GradScaler, optimizer: Any, *a: Any, **k: Any) -> Any:
        def note() -> None:
            found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values()
            if not any(flag.item() for flag in found):
                return
            for inner in filter(self._session.follows, unwrap_optimizers(optimizer)):
                if self._update_count == before:  # a fused optimizer is called all the same
                    self._session.before_update(inner)
                    self._session.after_update()
                if self._session.step:
                    self._session.step.skipped = True

        before = self._update_count
        result = step(scaler, optimizer, *a, **k)
        if scaler.is_enabled():
            self._report(note)
        return result

    # The update.

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._updates:
            self._updates += 1
            return None
        if self._backwards or not self._session.follows(optimizer):
            return None
        self._updates = 1
        self._update_count += 1
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._report(self._session.before_update, optimizer)
            return None

        def first_closure() -> Any:
            """The gradients come into being inside the step. Those of the first call are the step's."""
            loss = closure()
            if self._closure_open:
                self._closure_open = False
                self._report(self._session.before_update, optimizer)
            return loss

        self._closure_open = True
        if "closure" in kwargs:
            return args, {**kwargs, "closure": first_closure}
        return (args[0], first_closure, *args[2:]), kwargs

    def _after_step(self, *_: Any) -> None:
        if self._updates:
            self._updates -= 1
            if not self._updates:
                self._report(self._session.after_update)


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
