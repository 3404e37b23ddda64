"""Runs `gradparity check` on the scripts beside this file."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")


def torchrun(script, ranks=2, python=sys.executable):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    name, *arguments = script.split()
    return [
        str(python),
        "-m",
        "torch.distributed.run",
        *address,
        "--nproc-per-node",
        str(ranks),
        str(SCRIPTS / name),
        *arguments,
    ]


def environment(**more):
    return os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"} | more


def framework_variables(folder, script):
    """`folder` is the one that scripts/frameworks prints."""
    paths = [SCRIPTS, *([folder / "apart"] if script.startswith(("megatron", "titan", "tune", "torchao")) else [])]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}


class Checked:
    def __init__(self, folder, command, *flags, within=(), verb="check", **variables):
        line = [*within, os.environ["GRADPARITY_PROGRAM"], verb, "--json", "-", *flags, "--", *command]
        done = subprocess.run(
            line, cwd=folder, env=environment(**variables), capture_output=True, text=True, timeout=900
        )
        self.folder = folder
        self.code, self.said, self.report = done.returncode, done.stderr, done.stdout
        self.run = json.loads(done.stdout)["runs"][0] if done.stdout else {}
        self.notes = "\n".join(self.run.get("notes", ()))

    def __repr__(self):
        return f"exit {self.code}\n{self.said}" + json.dumps(
            {key: self.run.get(key) for key in ("reason", "findings", "unchecked", "notes")}, indent=1
        )

    def passes(self, stages):
        assert self.code == 0 and set(stages.split()) <= set(self.run["checked"]), repr(self)
        return self

    def fits_six_lines(self):
        line = [os.environ["GRADPARITY_PROGRAM"], "report", "-"]
        shown = subprocess.run(line, input=self.report, capture_output=True, text=True, timeout=60).stdout
        assert "would have caught" in shown.partition("\n")[0] and shown.count("\n") <= 6, shown
        return self

    def fails(self, cause):
        assert self.code == 1 and self.run["findings"][0]["cause"] == cause, repr(self)
        return self.run["findings"][0]

    def is_repeated_by_the_kept_captures(self):
        folders = [self.run["captures"][role] for role in ("reference", "candidate") if role in self.run["captures"]]
        line = [os.environ["GRADPARITY_PROGRAM"], "diff" if len(folders) == 2 else "inspect", "--json", "-", *folders]
        done = subprocess.run(line, cwd=self.folder, capture_output=True, text=True, timeout=60)
        again = json.loads(done.stdout)["runs"][0]
        for run in (again := dict(again), own := dict(self.run)):
            del run["notes"]  # check adds what it chose to record
            run.pop("protection", None)
        assert done.returncode == self.code and again == own
        return self

    def has_no_verdict(self, why):
        assert self.code == 3 and why in self.run["reason"] and not self.run["findings"], repr(self)
        return self
