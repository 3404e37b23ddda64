"""However a check ends, the job's processes end too, and nothing has to be put back."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from isolation.ways import PYTHON, WAYS, Marked, Tried, check_line, fill, in_both_ways, state_of
from robustness.jobs import wait_until

# It removes a file, starts a daemon, and says so. It says when SIGTERM comes, and whether it finds the file on request.
JOB = """
import os, signal, socket, subprocess, sys
os.unlink("last.pt")
subprocess.Popen(["sleep", "600"], start_new_session=True)
test = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
signal.signal(signal.SIGTERM, lambda *_: (test.send(b"T"), os._exit(0)))
test.send(b"!")
while test.recv(1):
    test.send(b"y" if os.path.exists("last.pt") else b"n")
"""


class Paused:
    def __init__(self, folder, line_for):
        self.marked = Marked()
        with socket.create_server(("127.0.0.1", 0)) as server:
            server.settimeout(60)
            line = line_for([*PYTHON, "-c", JOB, str(server.getsockname()[1])])
            variables = os.environ | self.marked.variables | {"PYTHONPATH": str(Path(__file__).parents[2] / "python")}
            self.check = subprocess.Popen(
                line, cwd=folder, env=variables, stdout=subprocess.DEVNULL, preexec_fn=self.reset_signals
            )
            self.job = server.accept()[0]
        self.job.settimeout(60)
        assert self.job.recv(1) == b"!"

    @staticmethod
    def reset_signals():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.job.close()
        self.check.wait(60)
        wait_until(lambda: not self.marked.processes(), "no process is left", patience=30)


@in_both_ways
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGKILL"])
def test_a_signal_to_check_becomes_sigterm_for_the_job(way, name, tmp_path):
    before = state_of(fill(tmp_path, {"last.pt": "old"}))
    with Paused(tmp_path, lambda job: check_line(way, job)) as paused:
        assert state_of(tmp_path) == before
        paused.check.send_signal(getattr(signal, name))
        assert paused.job.recv(1) == b"T"
    assert paused.check.returncode == (-signal.SIGKILL if name == "SIGKILL" else 3) and state_of(tmp_path) == before
    assert {path.name for path in (tmp_path / "gradparity-check").iterdir()} <= {"candidate", "candidate.log"}


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_the_job_ends_with_the_python_that_called_check(name, tmp_path):
    before = state_of(fill(tmp_path, {"last.pt": "old"}))
    calling = "import gradparity; gradparity.check({!r}, out='gradparity-check')"
    with Paused(tmp_path, lambda job: [sys.executable, "-c", calling.format(job)]) as paused:
        paused.check.send_signal(getattr(signal, name))
        assert paused.job.recv(1) == b"T"
    assert state_of(tmp_path) == before


def test_the_job_dies_with_its_supervisor_and_the_next_check_cleans_up(tmp_path):
    before = state_of(fill(tmp_path, {"last.pt": "old", "temporary/own": ""}))
    within = ["env", f"TMPDIR={tmp_path / 'temporary'}"]
    with Paused(tmp_path, lambda job: within + check_line("private_view", job)) as paused:
        supervisor = Path(f"/proc/{paused.check.pid}/task/{paused.check.pid}/children").read_text()
        os.kill(int(supervisor), signal.SIGKILL)
        assert paused.job.recv(1) == b""
    Tried("private_view", tmp_path, "true", TMPDIR=str(tmp_path / "temporary")).output()
    assert state_of(tmp_path).keys() == before.keys()


def test_a_process_that_ignores_sigterm_is_killed(tmp_path):
    marked = Marked()
    script = "trap '' TERM; setsid sleep 600 & sleep 600"
    tried = Tried("private_view", tmp_path, script, "--timeout", 0.5, **marked.variables)
    assert "--timeout 0.5" in tried.run["reason"] and marked.processes() == []


@in_both_ways
def test_a_job_can_stop_and_continue_its_own_processes(way, tmp_path):
    script = "(sleep 0.2; echo second) & kill -STOP $!; sleep 0.5; echo first; kill -CONT $!; wait"
    assert Tried(way, tmp_path, script).output().split() == ["first", "second"]


@in_both_ways
def test_what_another_run_writes_meanwhile_stays(way, tmp_path):
    fill(tmp_path, {"last.pt": "old"})
    with Paused(tmp_path, lambda job: check_line(way, job)) as paused:
        fill(tmp_path, {"new": "a real run's work"})
        (tmp_path / "new").replace(tmp_path / "last.pt")
        before = state_of(tmp_path)
        paused.job.send(b"?")
        assert paused.job.recv(1) == b"n"
    assert state_of(tmp_path) == before


def test_two_checks_share_a_project_but_not_a_folder(tmp_path, gradparity):
    fill(tmp_path, {"last.pt": "old"})
    with Paused(tmp_path, lambda job: check_line("private_view", job)):
        for words in (["check"], ["record", "--out", "gradparity-check"]):
            assert "another run" in gradparity(*words, "--", "true", cwd=tmp_path, code=2).stderr
        assert Tried("private_view", tmp_path, "cat last.pt", out="other").output() == "old"


@in_both_ways
def test_a_task_that_a_daemon_starts_joins_the_job_s_view(way, tmp_path):
    """As under srun. The test is the daemon: it starts the task with the job's environment, but not as its child."""
    before = state_of(fill(tmp_path, {"last.pt": "old"}))
    job = """
import json, os, socket, sys
open("from_job", "w").write("shared ")
daemon = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
daemon.sendall(json.dumps(dict(os.environ)).encode() + b"\\n"); daemon.recv(1)
print(open("last.pt").read())
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        line = check_line(way, [*PYTHON, "-c", job, server.getsockname()[1]])
        with subprocess.Popen(line, cwd=tmp_path, stdout=subprocess.DEVNULL), server.accept()[0] as connection:
            with connection.makefile() as lines:
                variables = json.loads(lines.readline())

            def start(script):
                task = [*WAYS[way], "/usr/bin/env", "-i", *map("=".join, variables.items()), "sh", "-c", script]
                return subprocess.Popen(task, cwd=tmp_path, stdout=subprocess.PIPE)

            with start("cat from_job >last.pt; echo view >>last.pt; exit 7") as task:
                assert task.wait(60) == 7
            endless = start("echo; exec sleep 600")
            endless.stdout.readline()
    with endless:
        assert endless.wait(60) == -signal.SIGTERM
    assert "shared view" in (tmp_path / "gradparity-check/candidate.log").read_text() and state_of(tmp_path) == before
