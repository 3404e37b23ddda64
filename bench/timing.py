"""Running and timing whole processes."""

import os
import resource
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PROGRAM = Path(os.environ["GRADPARITY_PROGRAM"])
ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    output: str
    cpu_seconds: float  # with those of all its descendants


def measure(*command: object, codes: tuple[int, ...] = (0,), limits: dict[int, int] | None = None) -> Measured:
    """Runs a command under these resource limits. Another exit code is an error, so that no failure is timed."""

    def restrict() -> None:
        for kind, most in (limits or {}).items():
            resource.setrlimit(kind, (most, most))

    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=errors, preexec_fn=restrict if limits else None
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if child.returncode not in codes:
            raise RuntimeError(f"{command} exited with {child.returncode}\n{output.read(4000)}{errors.read()}")
        return Measured(seconds, usage.ru_maxrss * 1024, output.read(), usage.ru_utime + usage.ru_stime)


def median_seconds(*command: object, times: int = 5, limits: dict[int, int] | None = None) -> float:
    return statistics.median(measure(*command, limits=limits).seconds for _ in range(times))


def row(work: str, figures: str, target: str = "", met: bool = True) -> None:
    print(f"{work}: {figures}" + (f"  [target: {target}: {'met' if met else 'MISSED'}]" if target else ""), flush=True)
