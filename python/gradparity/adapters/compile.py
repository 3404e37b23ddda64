"""`torch.compile`, as a wrapper and in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch._dynamo import OptimizedModule

from ..patching import Patches
from ..recording.events import Events
from .interface import Adapter


class CompileAdapter(Adapter):
    def wrapped_child(self, module: nn.Module) -> str | None:
        return "_orig_mod" if isinstance(module, OptimizedModule) else None

    def is_compiled(self, module: nn.Module, parent: nn.Module | None) -> bool:
        return module._compiled_call_impl is not None or isinstance(parent, OptimizedModule)

    def attach(self, events: Events, patches: Patches) -> None:
        def call(module: nn.Module, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return events.call_model(compiled, module, args, kwargs)

        # A model that was compiled in place runs its own hooks inside the compiled code.
        for named in events.modules:
            if not named.name and named.module._compiled_call_impl is not None:
                patches.wrap(named.module, "_compiled_call_impl", partial(call, named.module))
