"""What the launcher asks of a job, and what its processes tell it. harness/cli/launch/job.cpp is the other side."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

State = Literal["recording", "done", "failed", "raised", "again"]


@dataclass(frozen=True)
class Job:
    work: Path  # the launcher's scratch folder
    out: Path  # the capture
    launcher: int  # its process id
    start: int
    steps: int | None = None  # None: until the weights have moved
    sketch: bool = False
    overwrite: bool = False
    feeds: bool = False  # a reference will follow
    candidate: str | None = None  # in a reference, the capture that it is for
    one_process: bool = False  # the command is the candidate's own
    in_turn: bool = False  # the reference takes the ranks' microbatches one by one, and not together
    finer: bool = False  # record every module, and not the blocks alone
    roles: tuple[tuple[str, str], ...] = ()  # by the name of the axis

    @staticmethod
    def load() -> "Job":
        fields = json.loads(Path(os.environ["GRADPARITY_JOB"]).read_bytes())
        fields["roles"] = tuple(fields.get("roles", {}).items())
        return Job(**fields | {name: Path(fields[name]) for name in ("work", "out")})

    @property
    def feed(self) -> Path:
        return self.work / "feed"

    def tell(self, state: State, **fields: Any) -> None:
        path = self.work / "status" / str(os.getpid())
        path.with_suffix(".new").write_text(json.dumps({"state": state, "time": time.time(), **fields}))
        path.with_suffix(".new").replace(path.with_suffix(".json"))

    def stop(self, state: State, **fields: Any) -> NoReturn:
        """Waits to be killed: a process that ended would let its shell go on to the next command."""
        try:
            self.tell(state, **fields)
            while True:
                os.kill(self.launcher, 0)
                time.sleep(0.5)
        finally:
            os._exit(3)
