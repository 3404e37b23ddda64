"""Begins in every Python process of the job. All is idle until that makes an optimizer or reads from a loader."""

import functools
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import BadFileError, brief
from ..patching import Patches, forward_calls, when_imported
from ..releases import check_pytorch
from . import trackers
from .job import Job
from .no_graphs import run_without_graphs
from .one_device import share_one, show_only
from .one_process import start_one
from .saves import Saves

if TYPE_CHECKING:
    from .run import Run


def start() -> None:
    _Process(Job.load()).watch()


class _Process:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._wrap = functools.partial(Patches().wrap, traceable=True)
        self._run: Run | None = None
        self._saves = (
            Saves(lambda content: self._run.saw_save(content) if self._run else None) if job.resumes == "" else None
        )

    def watch(self) -> None:
        job = self._job
        trackers.silence(job.work)
        self._wrap(sys, "excepthook", self._raised)
        when_imported("torch", self._watch_torch)
        when_imported("torch.multiprocessing.spawn", lambda module: self._wrap(module, "_wrap", self._spawned))
        if job.shows_draws:
            when_imported("torch._inductor.config", lambda config: setattr(config, "fallback_random", True))
            when_imported(
                "torch.nn.functional", lambda f: self._wrap(f, "scaled_dot_product_attention", _plain_attention)
            )
        run_without_graphs()
        if job.one_gpu:
            share_one()
        show_only(job.device)
        if job.one_process:
            start_one(job.device, lambda why: job.stop("failed", text=why))

    def _spawned(self, run: Callable[..., None], work: Callable[..., Any], *rest: Any) -> None:
        """PyTorch catches the error of a process that it has spawned."""

        def watched(*args: Any) -> None:
            try:
                work(*args)
            except Exception as error:
                self._failed(error)
                raise

        run(watched, *rest)

    def _raised(self, show: Callable[..., None], kind: type, error: BaseException, trace: Any) -> None:
        if kind.__name__ == "SignalException":  # torchrun has stopped its workers, which is no error of the job's
            os._exit(128 + signal.SIGTERM)
        show(kind, error, trace)
        self._failed(error)

    def _failed(self, error: BaseException) -> None:
        instead = {}
        if self._run:
            self._run.abandon(error)
            instead = self._run.status() if hasattr(self._run, "session") else self._run.status_before_the_model()
        self._job.tell("raised", text=brief(error), rank=self._run is not None, **instead)

    def _watch_torch(self, torch: Any) -> None:
        def made(tell: Callable[["Run", Any], None], init: Callable[..., None], own: Any, *a: Any, **k: Any) -> None:
            init(own, *a, **k)
            if torch.utils.data.get_worker_info() is None:
                tell(self._started_run(), own)

        forward_calls(torch.autograd, "backward")
        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        self._wrap(torch.optim.Optimizer, "__init__", functools.partial(made, lambda run, own: run.add_optimizer(own)))
        self._wrap(iterator, "__init__", functools.partial(made, lambda run, own: run.add_loader(own)))

    def _started_run(self) -> "Run":
        try:
            self._run = self._run or self._new_run()
        except BadFileError as error:
            self._job.stop("failed", text=str(error), bad_input=True)
        except Exception as error:
            self._job.stop("failed", text=f"the recorder cannot start: {brief(error)}")
        return self._run

    def _new_run(self) -> "Run":
        check_pytorch()
        from .baseline_runs import BaselineRun, LaterRun
        from .job_run import JobRun
        from .layout_run import LayoutRun
        from .reference_run import ReferenceRun
        from .resume_runs import ResumedRun, SavingRun

        job = self._job
        if job.candidate:
            return (LayoutRun if job.plan.infers_layout else ReferenceRun)(job, Path(job.candidate))
        if job.baseline:
            return LaterRun(job, Path(job.baseline))
        if job.resumes is not None:
            return SavingRun(job, self._saves) if self._saves else ResumedRun(job)
        return BaselineRun(job) if job.keeps_pins else JobRun(job)


def _plain_attention(attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A fused kernel draws its mask where nothing can see it."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    if not kwargs.get("dropout_p", args[4] if len(args) > 4 else 0):
        return attend(*args, **kwargs)
    with sdpa_kernel(SDPBackend.MATH):
        return attend(*args, **kwargs)
