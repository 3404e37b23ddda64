"""How `bisect --vary` starts, hears and ends a command."""

import os
import signal
import subprocess

import pytest
from isolation.ways import Marked


@pytest.fixture
def shell(gradparity, tmp_path):
    """Runs a script as the baseline, which fails, and returns what was said of it."""

    def run(script, *flags, **options):
        command = gradparity.command_line("bisect", "--vary", "a=0,1", *flags, "--", "sh", "-c", script, "{a}")
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, **options)
        assert done.returncode == 3, done.stderr
        return done.stderr

    return run


def test_the_end_of_a_long_output_is_kept_in_order(shell):
    said = shell("seq 300000; echo one >/dev/stderr; echo two >/dev/stdout; exit 7")
    assert "| 300000 | one | two" in " ".join(said.split()) and "exit 7" in said


@pytest.mark.parametrize(
    ("rest", "flags", "words"),
    [("exit 1", [], "exit 1"), ("kill -9 $$", [], "killed by signal 9"), ("yes", ["--timeout", "0.5"], "--timeout")],
)
def test_workers_and_daemons_end_with_the_command(shell, rest, flags, words):
    marked = Marked()
    assert words in shell(f"sleep 100 & setsid sleep 100 & {rest}", *flags, env=os.environ | marked.variables)
    assert marked.processes() == []


@pytest.mark.parametrize(
    "prepare",
    [
        lambda: os.close(0),
        lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
        lambda: signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD}),
    ],
    ids=["no-input", "ignored", "blocked"],
)
def test_the_exit_is_seen_whatever_we_inherit(shell, prepare):
    assert "exit 7" in shell("cat; exit 7", preexec_fn=prepare)


def test_the_command_does_not_inherit_our_ignored_signals(shell):
    assert f"killed by signal {signal.SIGPIPE}" in shell("kill -PIPE $$")


def test_the_capture_s_folder_is_real_by_whatever_path_it_is_reached(gradparity, tmp_path):
    script = "mkdir work; ln -s {capture} work/out; cd work; echo {a} >out/notes; exit 1"
    gradparity("bisect", "--vary", "a=0,1", "--capture", "kept", "--", "sh", "-ec", script, cwd=tmp_path, code=3)
    assert [path.read_text() for path in tmp_path.rglob("notes")] == ["0\n"] and not (tmp_path / "work").exists()
