"""Starts a job in a session of its own, so that every process it makes can be found, signalled and accounted for."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

# Only a hang takes this long; it is no measure of speed.
PATIENCE = 120


def wait_until(condition, what, patience=PATIENCE):
    end = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < end, f"gave up waiting until {what}"
        time.sleep(0.02)
    return result


class Job:
    def __init__(self, command, **options):
        self.command = [str(word) for word in command]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        self.process = subprocess.Popen(self.command, text=True, start_new_session=True, **options)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.__exit__(*error)

    def pids(self):
        """The job's living processes."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, ValueError):
                state, _parent, _group, session, *_ = stat.read_text().rpartition(")")[2].split()
                if int(session) == self.process.pid and state != "Z":
                    found.append(int(stat.parent.name))
        return found

    def pid_of(self, rank):
        """The process that mpirun started as `rank`."""
        for pid in self.pids():
            with contextlib.suppress(OSError):
                if f"OMPI_COMM_WORLD_RANK={rank}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    return pid
        return None

    def wait(self):
        """Waits for the end, and checks that no process is left."""
        stdout, stderr = self.process.communicate(timeout=PATIENCE)
        wait_until(lambda: not self.pids(), "no process is left", patience=10)
        return subprocess.CompletedProcess(self.command, self.process.returncode, stdout, stderr)
