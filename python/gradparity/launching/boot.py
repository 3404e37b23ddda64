"""Begins in every Python process of the job. All is idle until that makes an optimizer or reads from a loader."""

import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import brief
from ..patching import Patches, when_imported
from . import trackers
from .job import Job

if TYPE_CHECKING:
    from .run import Run


def start() -> None:
    _Process(Job.load()).watch()


class _Process:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._wrap = functools.partial(Patches().wrap, traceable=True)
        self._run: Run | None = None

    def watch(self) -> None:
        job = self._job
        trackers.silence(job.work)
        self._wrap(sys, "excepthook", self._raised)
        when_imported("torch", self._watch_torch)
        if job.one_process:
            when_imported(
                "torch.distributed.launcher.api", lambda module: self._wrap(module, "launch_agent", _launch_one)
            )
        if job.saves_pins or job.candidate:
            # Compiled code then draws its random numbers through the operators that are watched.
            when_imported("torch._inductor.config", lambda config: setattr(config, "fallback_random", True))

    def _raised(self, show: Callable[..., None], kind: type, error: BaseException, trace: Any) -> None:
        if kind.__name__ == "SignalException":  # torchrun has stopped its workers, which is no error of the job's
            os._exit(128 + signal.SIGTERM)
        show(kind, error, trace)
        self._job.tell("raised", text=brief(error), rank=self._run is not None)
        if self._run:
            self._run.abandon()

    def _watch_torch(self, torch: Any) -> None:
        def made(tell: Callable[["Run", Any], None], init: Callable[..., None], own: Any, *a: Any, **k: Any) -> None:
            init(own, *a, **k)
            if torch.utils.data.get_worker_info() is None:
                tell(self._started_run(), own)

        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        self._wrap(torch.optim.Optimizer, "__init__", functools.partial(made, lambda run, own: run.add_optimizer(own)))
        self._wrap(iterator, "__init__", functools.partial(made, lambda run, own: run.add_loader(own)))

    def _started_run(self) -> "Run":
        try:
            from .run import Run

            self._run = self._run or Run(self._job)
        except Exception as error:
            self._job.stop("failed", text=f"the recorder cannot start: {brief(error)}")
        return self._run


def _launch_one(launch: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """torchrun, wherever in the command it is called, and what else builds on it."""
    config.min_nodes = config.max_nodes = config.nproc_per_node = 1
    return launch(config, *args, **kwargs)
