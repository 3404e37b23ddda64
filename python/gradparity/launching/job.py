"""What the launcher asks of a job, and what its processes tell it. harness/launch/job.cpp is the other side."""

import json
import os
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

State = Literal["recording", "done", "failed", "raised", "again"]


@dataclass(frozen=True)
class Plan:
    """What a reference has learnt that it has to do, and tells the launcher so as to be run again."""

    joins_because: str = ""  # why no step takes the job's microbatches one by one
    unjoined_because: str = ""  # why none takes them as one batch
    per_pass: int | None = None  # the job's microbatches that one of the script's stands for, if not one of each rank
    infers_layout: bool = False  # of a job that may be sharded by hand, and does nothing else
    regroups: bool = False  # its batches are cut from the job's samples, as they are where it has several ranks
    data_axes: list[list[int]] | None = None  # the stride and size of each, if not every rank has its own rows
    stretch: str | None = None  # the fraction by which its batches must grow for a step to have the job's rows
    own_samples: bool = False  # since it failed on the job's


@dataclass(frozen=True)
class Job:
    work: Path  # the launcher's scratch folder
    out: Path  # the capture
    start: int
    steps: int | None = None  # None: until the weights have moved
    sketch: bool = False
    one_gpu: bool = False  # all ranks take the same
    saves_pins: bool = False  # a reference will follow
    layout: dict[str, Any] | None = None  # as `by_hand` has inferred it
    candidate: str | None = None  # in a reference, the capture that it is for
    one_process: bool = False  # the command is the candidate's own
    device: str | None = None  # the GPU of the job's first rank
    factor: float | None = None  # of the job's gradients over the sums of their contributions
    plan: Plan = field(default_factory=Plan)
    shows_draws: bool = False  # kernels that draw random numbers of their own give way to others
    every_module: bool = False  # and not the blocks alone
    roles: tuple[tuple[str, str], ...] = ()  # by the name of the axis
    other_command: bool = False  # the run that this one is compared with may be of another one
    own: Sequence[str] = ()  # the pins that are left out
    names: dict[str, Any] | None = None  # the map of the two runs' names: its `source`, and its `rules`
    keeps_pins: bool = False  # in the capture, which is to be a baseline
    baseline: str | None = None  # the capture that this run replays
    resumes: str | None = None  # the `run` whose checkpoint this one loads; empty in the run that is to save one

    @staticmethod
    def load() -> "Job":
        fields = json.loads(Path(os.environ["GRADPARITY_JOB"]).read_bytes())
        fields["roles"] = tuple(fields.get("roles", {}).items())
        fields["plan"] = Plan(**fields.get("plan") or {})
        return Job(**fields | {name: Path(fields[name]) for name in ("work", "out")})

    @property
    def pins(self) -> Path:
        return self.work / "pins"

    def again(self, **changes: Any) -> NoReturn:
        """Has the launcher start the command anew, with these changes to the plan."""
        self.stop("again", plan=asdict(replace(self.plan, **changes)))

    def tell(self, state: State, **fields: Any) -> None:
        host = os.uname().nodename
        name = self.work / "status" / f"{host}-{os.getpid()}"
        Path(f"{name}.new").write_text(json.dumps({"state": state, "time": time.time(), "host": host, **fields}))
        os.replace(f"{name}.new", f"{name}.json")

    def stop(self, state: State, **fields: Any) -> NoReturn:
        """Waits for the launcher's SIGTERM: a process that ended would let its shell go on to the next command."""
        try:
            if threading.current_thread() is threading.main_thread():
                _exit_on_sigterm()
            self.tell(state, **fields)
            while True:
                time.sleep(0.05)  # a signal that another thread has taken is handled only between sleeps
        finally:
            os._exit(3)


def _exit_on_sigterm() -> None:
    """A trainer's own handler often only sets a flag for its loop, which will not run again."""
    own = signal.getsignal(signal.SIGTERM)

    def end(number: int, frame: Any) -> None:
        if callable(own):
            own(number, frame)
        raise SystemExit

    signal.signal(signal.SIGTERM, end)
