"""Tells when a job saves a checkpoint. Importing this imports nothing of PyTorch."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from ..patching import Patches, when_imported

_WRITERS = (
    ("torch.serialization", ("save",)),
    ("torch.distributed.checkpoint.state_dict_saver", ("save", "async_save", "save_state_dict")),
    ("safetensors.torch", ("save_file",)),
    ("pickle", ("dump",)),
)


class Saves:
    """`on_save` is given what is about to be written."""

    def __init__(self, on_save: Callable[[Any], None]) -> None:
        self._on_save = on_save
        self._pending: list[Future[Any]] = []
        for module, names in _WRITERS:
            when_imported(module, partial(self._watch, names))

    def wait(self) -> None:
        """For those that are written in the background."""
        while self._pending:
            self._pending.pop().exception()

    def _watch(self, names: tuple[str, ...], module: Any) -> None:
        for name in (name for name in names if hasattr(module, name)):
            Patches().wrap(module, name, self._save, traceable=True)

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._on_save(args[0] if args else next(iter(kwargs.values()), None))
        result = save(*args, **kwargs)
        if isinstance(future := getattr(result, "upload_completion", result), Future):
            self._pending.append(future)
        return result
