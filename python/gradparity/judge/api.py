"""Calls the C++ judge. No rule of comparison lives in Python."""

import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..errors import GradparityError, InputError
from ..program import find_program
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
    offset: int = 0,
    bounds: Mapping[str, float] | None = None,
    ignore: str | Iterable[str] = (),
    verbose: bool = False,
) -> Report:
    """Judges the candidate capture against the reference, as `gradparity diff` does.

    `truth` is the reference run in fp64, and `repeat` a second reference run. `bounds` sets the bound for patterns of
    keys, and `ignore` leaves keys out. With an `offset`, the candidate's step S meets the reference's S + offset.
    `verbose` puts the details into the report's text.
    Raises InputError where the program refuses a capture or a pattern.
    """
    folders = {"truth": truth, "repeat": repeat}
    flags = [f"--{flag}={os.path.abspath(folder)}" for flag, folder in folders.items() if folder is not None]
    flags += [f"--offset={offset}"] if offset else []
    return _judge(["diff", os.path.abspath(reference), os.path.abspath(candidate), *flags], bounds, ignore, verbose)


def inspect(
    capture: PathLike,
    *,
    bounds: Mapping[str, float] | None = None,
    ignore: str | Iterable[str] = (),
    verbose: bool = False,
) -> Report:
    """Judges a capture with no reference, as `gradparity inspect` does. The options are those of `diff`."""
    return _judge(["inspect", "--brief", os.path.abspath(capture)], bounds, ignore, verbose)


def check(
    command: Sequence[str | os.PathLike[str]],
    *,
    reference: Sequence[str | os.PathLike[str]] | bool = True,
    baseline: PathLike | None = None,
    resume: Sequence[str | os.PathLike[str]] | None = None,
    own: str | Iterable[str] = (),
    map: PathLike | None = None,
    steps: int | None = None,
    start: int = 0,
    sketch: bool = False,
    one_gpu: bool = False,
    timeout: float | None = None,
    out: PathLike | None = None,
    bounds: Mapping[str, float] | None = None,
    ignore: str | Iterable[str] = (),
    roles: Mapping[str, str] | None = None,
    verbose: bool = False,
) -> Report:
    """Runs `gradparity check` on a command, and raises ParityError unless it passes.

    `reference` is another command, or False for none. In its place, `baseline` is a folder that `gradparity record`
    has written, or `resume` the command that goes on from this one's checkpoint. `own` names the pins to leave out, and
    `map` a file that pairs the two runs' parameters. The captures are kept only if `out` names a folder.
    """
    __tracebackhide__ = True
    if any(isinstance(each, str) for each in (command, reference, resume)):
        raise InputError("give a command as a list of words, as shlex.split makes it")
    flags = [
        f"--{flag}={value}"
        for flag, value in (("steps", steps), ("start", start), ("timeout", timeout))
        if value is not None
    ]
    flags += ["--sketch"] * sketch + ["--one-gpu"] * one_gpu + ["--no-reference"] * (reference is False)
    flags += [f"--role={axis}={role}" for axis, role in (roles or {}).items()]
    for flag, words in (("reference", reference), ("resume", resume)):
        flags += [] if words is None or isinstance(words, bool) else [f"--{flag}={shlex.join(str(w) for w in words)}"]
    paths = (("baseline", baseline), ("map", map))
    flags += [f"--{flag}={os.path.abspath(path)}" for flag, path in paths if path is not None]
    flags += [f"--own={pin}" for pin in ([own] if isinstance(own, str) else own)]
    with tempfile.TemporaryDirectory(prefix="gradparity-") as scratch:
        arguments = ["check", f"--out={os.path.abspath(out or scratch)}", *flags]
        report = _judge(arguments, bounds, ignore, verbose, ["--", *(str(word) for word in command)])
    if not report.passed:
        raise ParityError(report)
    return report


def _judge(
    arguments: list[str],
    bounds: Mapping[str, float] | None,
    ignore: str | Iterable[str],
    verbose: bool,
    job: Sequence[str] = (),
) -> Report:
    # Absolute paths and `--flag=value` keep a leading dash from reading as an option.
    command = [str(find_program()), *arguments, *["--verbose"] * verbose]
    command += [f"--bound={pattern}={bound}" for pattern, bound in (bounds or {}).items()]
    command += [f"--ignore={pattern}" for pattern in ([ignore] if isinstance(ignore, str) else ignore)]
    with tempfile.TemporaryDirectory(prefix="gradparity-") as scratch:
        path = Path(scratch, "report.json")
        done = _run([*command, "--json", str(path), *job])
        if done.returncode == _BAD_INPUT:
            raise InputError(done.stderr.strip())
        if not path.exists():
            raise GradparityError(f"{command[0]} ended with status {done.returncode}: {done.stderr.strip()}")
        return parse_report(json.loads(path.read_bytes()), done.stdout)


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    """However this process ends, the program is asked to end, and has the time to take the job's processes with it."""
    variables = os.environ | {"GRADPARITY_CALLER": str(os.getpid())}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=variables, encoding="utf-8", errors="replace"
    ) as program:
        try:
            output, errors = program.communicate()
        except BaseException:
            program.terminate()
            program.communicate()
            raise
    return subprocess.CompletedProcess(command, program.returncode, output, errors)


def assert_parity(
    reference: PathLike,
    candidate: PathLike,
    *,
    truth: PathLike | None = None,
    repeat: PathLike | None = None,
    bounds: Mapping[str, float] | None = None,
    ignore: str | Iterable[str] = (),
    verbose: bool = False,
) -> Report:
    """Like `diff`, but raises ParityError, an AssertionError, unless the verdict is a pass."""
    __tracebackhide__ = True  # pytest then points at the caller
    report = diff(reference, candidate, truth=truth, repeat=repeat, bounds=bounds, ignore=ignore, verbose=verbose)
    if not report.passed:
        raise ParityError(report)
    return report
