"""Begins in every Python process of the job. All is idle until that makes an optimizer."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..patching import Patches, forward_calls, when_imported
from ..releases import check_pytorch
from .spool import Spool

if TYPE_CHECKING:
    from .watcher import Watcher


def start() -> None:
    with contextlib.suppress(OSError):  # a job that this one submits may outlive the folder
        when_imported("torch", _Process(Spool(Path(os.environ["GRADPARITY_WATCH"]))).watch)


class _Process:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._watcher: Watcher | None = None

    def watch(self, torch: Any) -> None:
        def made(init: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            init(optimizer, *args, **kwargs)
            try:
                if torch.utils.data.get_worker_info() is None:
                    self._started_watcher().add_optimizer(optimizer)
            except Exception as error:
                self._spool.failed(error)

        forward_calls(torch.autograd, "backward")
        Patches().wrap(torch.optim.Optimizer, "__init__", made, traceable=True)

    def _started_watcher(self) -> "Watcher":
        if self._watcher is None:
            self._spool.enrol()
            check_pytorch()
            from .watcher import Watcher

            self._watcher = Watcher(self._spool)
        return self._watcher
