"""Attaches a recording to the model's modules and to autograd, and lets each adapter attach to its framework."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..patching import Patches
from ..registry import AdapterPart, active
from .calls import Invocation
from .events import Events
from .input_gradients import InputGradHook
from .losses import backward_root, root_tensor
from .operators import eager
from .rows import named_tensors
from .session import Session


class _ModuleHook:
    """Does nothing inside compiled code, so that no graph breaks, or in a copy of the model."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return None if torch.compiler.is_compiling() or self._function is None else self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModuleHook, ()


def module_hook(function: Callable[..., Any]) -> Callable[..., Any]:
    return _ModuleHook(eager(function))


class Hooks:
    def __init__(self, session: Session) -> None:
        self.events, self._activations = Events(session), session.options.activations
        self._entry = session.options.entry
        self._input_gradients = session.options.input_gradients
        self._input_hooks: dict[str, InputGradHook | None] = {}
        self._patches = Patches()

    def install(self) -> None:
        self._hook_modules()
        self._patches.wrap(torch.autograd, "backward", self._backward)
        for adapter in active(EventSource):
            adapter.attach(self.events, self._patches)

    def remove(self) -> None:
        self._patches.remove()

    def _hook_modules(self) -> None:
        hold = self._patches.hold
        watched: set[str] = set()
        for name, module in ((named.name, named.module) for named in self.events.modules if not named.compiled):
            if name == self._entry:
                hold(module.register_forward_pre_hook(module_hook(self._enter), prepend=True, with_kwargs=True))
                hold(module.register_forward_hook(module_hook(self._leave), always_call=True))
            # A module without parameters of its own has no precision to tell. A wrapper may hide a leaf's.
            if not name or module._parameters or not module._modules:
                hold(module.register_forward_pre_hook(module_hook(partial(self._observe, name))))
            if name and name not in watched and self._activations.match(name):
                watched.add(name)  # the outermost wrapper of that name
                hold(module.register_forward_hook(module_hook(partial(self._output, name))))
                if self._input_gradients:
                    hold(
                        module.register_forward_pre_hook(
                            module_hook(partial(self._input, name)), prepend=True, with_kwargs=True
                        )
                    )

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        invocation = Invocation(module, args, kwargs)
        self.events.enter_model(invocation, module)
        return invocation.args, invocation.kwargs

    def _leave(self, _: nn.Module, __: Any, output: Any) -> Any:
        return self.events.leave_model(output)

    def _observe(self, name: str, module: nn.Module, _: Any) -> None:
        self.events.enter_module(name, module)

    def _input(self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def note() -> None:
            self._input_hooks[name] = InputGradHook.of(args, kwargs) if self.events.is_in_model else None

        self.events.report(note)

    def _output(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        def on_gradient(keep: Callable[[Tensor], None]) -> None:
            tensor = next(tensor for _, tensor in named_tensors("", output))
            if tensor.requires_grad:
                self._patches.hold(tensor.register_hook(eager(keep)))

        self.events.module_output(name, output, on_gradient, module)
        if input_hook := self._input_hooks.pop(name, None):
            self.events.module_input(name, input_hook, output, self._patches.hold)

    def _backward(
        self, backward: Callable[..., None], tensors: Any, grad_tensors: Any = None, *a: Any, **k: Any
    ) -> None:
        with self.events.backward(lambda: backward_root(tensors, grad_tensors), root_tensor(tensors, grad_tensors)):
            backward(tensors, grad_tensors, *a, **k)


class EventSource(AdapterPart):
    """How a framework's steps are followed."""

    def attach(self, events: Events, patches: Patches) -> None:
        """Makes the framework report to `events`. What goes through `patches` is undone when the recording ends."""
