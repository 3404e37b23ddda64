"""What all commands share: usage errors, exit codes, and the way to the engine."""

import os
import shutil
import subprocess

import pytest


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "give a command"),
        (["rnu"], 'did you mean "run"'),
        (["run"], "SCENARIO is required"),
        (["run", "a", "b"], 'unexpected argument "b"'),
        (["check", "torchrun", "train.py"], "put -- before your command"),
        (["explain", "no_reference"], "a reason for no verdict"),
        (["run", "a", "--layuot", "tp=2"], 'did you mean "--layout"'),
        (["run", "a", "--backend", "mip"], 'did you mean "mpi"'),
        (["run", "a", "--seed", "99999999999999999999"], "--seed"),
        (["run", "a", "--timeout", "nan"], "--timeout"),
        (["run", "a", "--json", ""], "--json"),
        (["run", "a", "--json", "--expect"], "--json"),
        (["selftest", "--random", "0"], "at least 1"),
        (["\x1b[2J"], "\\x1b[2J"),
    ],
)
def test_bad_usage_names_the_remedy(gradparity, arguments, reason):
    done = gradparity(*arguments, code=2)
    assert reason in done.stderr
    assert done.stdout == ""


def test_a_usage_error_marks_no_commit_as_bad(gradparity):
    gradparity("run", "--layuot", "--git-bisect", code=125)


def test_under_mpirun_a_usage_error_is_printed_once(gradparity):
    assert gradparity("run", "a", "--layuot", code=2, ranks=3).stderr.count("did you mean") == 1


@pytest.fixture
def alone(tmp_path):
    """Runs a copy of the light program, in a folder of its own."""
    program = shutil.copy(os.environ["GRADPARITY_PROGRAM"], tmp_path)
    return lambda *arguments: subprocess.run([program, *arguments], capture_output=True, text=True)


def test_without_the_engine_it_says_how_to_get_it(alone):
    for arguments in (["run", "a"], ["bisect", "a"], ["selftest"], ["faults"]):
        done = alone(*arguments)
        assert done.returncode == 3
        assert "not installed" in done.stderr and "scripts/gradparity" in done.stderr
    assert alone("run", "a", "--git-bisect").returncode == 125
    assert "--layout" in alone("run", "--help").stdout
    assert "back ends: none" in alone("--version").stdout


def test_an_engine_that_lacks_a_library_is_no_verdict(alone, tmp_path):
    engine = tmp_path / "gradparity-engine"
    engine.write_bytes((tmp_path / "gradparity").read_bytes().replace(b"libc.so.6", b"libc.so.X"))
    engine.chmod(0o755)
    done = alone("faults")
    assert done.returncode == 3
    assert "libc.so.X" in done.stderr


def test_the_engine_gets_the_arguments_as_they_are(alone, tmp_path):
    shutil.copy(shutil.which("echo"), tmp_path / "gradparity-engine")
    assert alone("run", "--layout", "tp=2, SP", "a $b").stdout == "run --layout tp=2, SP a $b\n"


def test_every_flag_whose_help_shows_dots_takes_several_values(alone, tmp_path):
    shutil.copy(shutil.which("echo"), tmp_path / "gradparity-engine")
    done = alone("run", "--layout", "tp=2", "ddp=2", "--sketch", "--precision", "fp32", "bf16", "a")
    assert done.stdout == "run --layout tp=2 --layout ddp=2 --sketch --precision fp32 --precision bf16 a\n"
    assert "--role b: give an axis" in alone("record", "--out", "c", "--role", "a=data", "b", "--", "true").stderr
    assert '--bound "b"' in alone("check", "--bound", "a=1", "b", "--", "true").stderr
