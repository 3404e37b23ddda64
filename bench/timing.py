"""Running and timing whole processes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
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
    with tempfile.TemporaryDirectory() as folder:
        result, output, errors = (Path(folder, name) for name in ("result", "output", "errors"))
        meter = [sys.executable, "-I", "-S", ROOT / "bench" / "meter.py", result, json.dumps([*(limits or {}).items()])]
        with output.open("w") as stdout, errors.open("w") as stderr:
            subprocess.run([*map(str, [*meter, *command])], stdout=stdout, stderr=stderr, check=False)
        code, seconds, peak_bytes, cpu_seconds = json.loads(result.read_text()) if result.exists() else [None] * 4
        if code not in codes:
            raise RuntimeError(f"{command} exited with {code}\n{output.read_text()[:4000]}{errors.read_text()}")
        return Measured(seconds, peak_bytes, output.read_text(), cpu_seconds)


def median_seconds(*command: object, times: int = 5, limits: dict[int, int] | None = None) -> float:
    return statistics.median(measure(*command, limits=limits).seconds for _ in range(times))


def row(work: str, figures: str, target: str = "", met: bool = True) -> None:
    print(f"{work}: {figures}" + (f"  [target: {target}: {'met' if met else 'MISSED'}]" if target else ""), flush=True)
