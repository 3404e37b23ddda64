"""Runs small commands under `check`, in each of the two ways that protect a user's files."""

import ctypes
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("scripts")
PYTHON = [sys.executable, "-S"]
HAS_LANDLOCK = ctypes.CDLL(None).syscall(444, None, 0, 1) >= 3


def forbidding(calls):
    return [*PYTHON, str(SCRIPTS / "forbid.py"), calls]


# What to put before the program. Landlock is taken from the first way, so that it cannot hide a write that escaped.
WAYS = {"private_view": forbidding("landlock"), "diverted": forbidding("ptrace")}
needs_landlock = pytest.mark.skipif(not HAS_LANDLOCK, reason="the second way needs Landlock, of Linux 6.2")
in_both_ways = pytest.mark.parametrize("way", ["private_view", pytest.param("diverted", marks=needs_landlock)])


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def state_of(folder):
    """All that a user could notice. A file's ctime moves with any change to it, even one that was undone."""
    found = {path: path.lstat() for path in folder.rglob("*") if "gradparity-check" not in path.parts}
    return {path: (status.st_ino, status.st_mode, status.st_size, status.st_ctime_ns) for path, status in found.items()}


def check_line(way, command, *flags):
    return [*WAYS[way], os.environ["GRADPARITY_PROGRAM"], "check", "--json", "-", *map(str, [*flags, "--", *command])]


class Tried:
    """A command that trains nothing, so the check ends with exit 3. A text is run by the shell."""

    def __init__(self, way, folder, command, *flags, out="gradparity-check", **variables):
        line = check_line(way, ["sh", "-ec", command] if isinstance(command, str) else command, "--out", out, *flags)
        done = subprocess.run(line, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=120)
        assert done.returncode == 3 and done.stdout, done.stderr
        self.said, self.run = done.stderr, json.loads(done.stdout)["runs"][0]
        self.log = (folder / out / "candidate.log").read_text(errors="replace").partition("\n")[2]

    def output(self):
        assert "without a step" in self.run["reason"], self.run["reason"] + "\n" + self.log
        return self.log


class Marked:
    """Finds the processes that have inherited `variables`."""

    def __init__(self):
        self.variables = {"TEST_MARK": uuid.uuid4().hex}

    def processes(self):
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if self.variables["TEST_MARK"].encode() in (process / "environ").read_bytes():
                    found.append((process / "comm").read_text().strip())
            except OSError:
                continue
        return found
