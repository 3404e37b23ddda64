"""Calls the C++ judge. No rule of comparison lives in Python."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..errors import GradparityError, InputError
from .program import find_program
from .report import Report, parse_report

PathLike = str | os.PathLike[str]
_BAD_INPUT = 2


class ParityError(GradparityError, AssertionError):
    """The candidate did not pass. The message is the terminal report."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def diff(
    reference: PathLike,
    candidate: PathLike,
    *,
    truth: PathLike | None = None,
    repeat: PathLike | None = None,
    bounds: Mapping[str, float] | None = None,
    ignore: str | Iterable[str] = (),
) -> Report:
    """Judges the candidate capture against the reference, as `gradparity diff` does.

    `truth` is the reference run in fp64, and `repeat` a second reference run. `bounds` sets the bound for patterns of
    keys, and `ignore` leaves keys out. Raises InputError where the program refuses a capture or a pattern.
    """
    folders = {"truth": truth, "repeat": repeat}
    flags = [f"--{flag}={os.path.abspath(folder)}" for flag, folder in folders.items() if folder is not None]
    return _judge(["diff", os.path.abspath(reference), os.path.abspath(candidate), *flags], bounds, ignore)


def inspect(
    capture: PathLike, *, bounds: Mapping[str, float] | None = None, ignore: str | Iterable[str] = ()
) -> Report:
    """Judges a capture with no reference, as `gradparity inspect` does. The options are those of `diff`."""
    return _judge(["inspect", "--brief", os.path.abspath(capture)], bounds, ignore)


def _judge(arguments: list[str], bounds: Mapping[str, float] | None, ignore: str | Iterable[str]) -> Report:
    # Absolute paths and `--flag=value` keep a leading dash from reading as an option.
    command = [str(find_program()), *arguments]
    command += [f"--bound={pattern}={bound}" for pattern, bound in (bounds or {}).items()]
    command += [f"--ignore={pattern}" for pattern in ([ignore] if isinstance(ignore, str) else ignore)]
    with tempfile.TemporaryDirectory(prefix="gradparity-") as scratch:
        path = Path(scratch, "report.json")
        done = subprocess.run([*command, "--json", path], capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode == _BAD_INPUT:
            raise InputError(done.stderr.strip())
        if not path.exists():
            raise GradparityError(f"{command[0]} ended with status {done.returncode}: {done.stderr.strip()}")
        return parse_report(json.loads(path.read_bytes()), done.stdout)


def assert_parity(
    reference: PathLike,
    candidate: PathLike,
    *,
    truth: PathLike | None = None,
    repeat: PathLike | None = None,
    bounds: Mapping[str, float] | None = None,
    ignore: str | Iterable[str] = (),
) -> Report:
    """Like `diff`, but raises ParityError, an AssertionError, unless the verdict is a pass."""
    __tracebackhide__ = True  # pytest then points at the caller
    report = diff(reference, candidate, truth=truth, repeat=repeat, bounds=bounds, ignore=ignore)
    if not report.passed:
        raise ParityError(report)
    return report
