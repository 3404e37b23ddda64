"""Begins in every Python process of the job. All is idle until that makes an optimizer or reads from a loader."""

import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import brief
from . import trackers
from .imports import replace, when_imported
from .job import Job

if TYPE_CHECKING:
    from .run import Run


def start() -> None:
    job = Job.load()
    trackers.silence(job.work)
    replace(sys, "excepthook", functools.partial(_raised, job))
    when_imported("torch", functools.partial(_watch_torch, job))
    if job.one_process:
        when_imported("torch.distributed.launcher.api", lambda module: replace(module, "launch_agent", _launch_one))
    if job.feeds or job.candidate:
        # Compiled code then draws its random numbers through the operators that are watched.
        when_imported("torch._inductor.config", lambda config: setattr(config, "fallback_random", True))


def _raised(job: Job, show: Callable[..., None], kind: type, error: BaseException, trace: Any) -> None:
    if kind.__name__ == "SignalException":  # torchrun has stopped its workers, which is no error of the job's
        os._exit(128 + signal.SIGTERM)
    show(kind, error, trace)
    job.tell("raised", text=brief(error), rank=_run.cache_info().currsize > 0)
    if _run.cache_info().currsize:
        _run(job).abandon()


def _launch_one(launch: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """torchrun, wherever in the command it is called, and what else builds on it."""
    config.min_nodes = config.max_nodes = config.nproc_per_node = 1
    return launch(config, *args, **kwargs)


@functools.cache
def _run(job: Job) -> "Run":
    try:
        from .candidate import Candidate
        from .reference import Reference

        return Reference(job) if job.candidate else Candidate(job)
    except Exception as error:
        job.stop("failed", text=f"the recorder cannot start: {brief(error)}")


def _watch_torch(job: Job, torch: Any) -> None:
    def made(tell: Callable[["Run", Any], None], original: Callable[..., None], own: Any, *a: Any, **k: Any) -> None:
        original(own, *a, **k)
        if torch.utils.data.get_worker_info() is None:
            tell(_run(job), own)

    replace(torch.optim.Optimizer, "__init__", functools.partial(made, lambda run, own: run.finder.add_optimizer(own)))
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    replace(iterator, "__init__", functools.partial(made, lambda run, own: run.loaders.add(own)))
