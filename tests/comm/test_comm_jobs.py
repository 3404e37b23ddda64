"""Whole jobs that freeze, die or give up at each stage end promptly, name the rank, and leave no process."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from robustness.jobs import Job

PROGRAM = Path(os.environ["GRADPARITY_PROGRAM"]).parent.parent / "tests" / "comm_job"

# (back end, event, rank or -1 for all): (exit code, what is printed)
CASES = {
    ("threads", "hang-run", 1): (3, "fatal [1]: rank 1 made no call for 1 s"),
    ("mpi", "hang-run", 0): (3, "fatal [0]: rank 0 made no call for 1 s"),
    ("mpi", "freeze-run", 2): (3, "fatal [2]: rank 2 "),
    ("mpi", "freeze-run", 0): (3, "fatal [0]: rank 0 did not respond"),
    ("mpi", "freeze-share", 0): (3, "fatal [0]: rank 0 did not respond"),
    ("mpi", "freeze-collect", 1): (3, "fatal [1]: rank 1 did not respond"),
    ("mpi", "freeze-collect", 3): (3, "fatal [3]: rank 3 did not respond"),
    ("mpi", "freeze-start", 2): (3, "fatal [2]: not every process joined"),
    ("mpi", "kill-run", 1): (137, ""),
    ("mpi", "busy-share", 0): (0, "leader: done"),
    ("mpi", "throw-start", -1): (2, "leader: bad input"),
    ("mpi", "throw-share", -1): (2, "leader: bad input"),
    ("mpi", "throw-share", 0): (2, "leader: bad input"),
    ("mpi", "throw-start", 2): (3, "leader: rank 2 left the job early: bad input"),
    ("mpi", "throw-collect", 3): (3, "leader: rank 3 left the job early: bad input"),
}


@pytest.fixture(scope="module")
def outcomes(gradparity):
    """The jobs spend their time asleep, so several run at once."""
    # pytest sets a variable for each test, and exec fails if another thread changes the environment that it inherits.
    environment = dict(os.environ)

    def run(case):
        launcher = gradparity.command_line(ranks=4 if case[0] == "mpi" else None)[:-1]
        with Job([*launcher, PROGRAM, *case], stderr=subprocess.STDOUT, env=environment) as job:
            return job.wait()

    with ThreadPoolExecutor(3) as pool:
        yield {case: pool.submit(run, case) for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_job_ends_cleanly(outcomes, case):
    code, text = CASES[case]
    done = outcomes[case].result()
    assert done.returncode == code, done.stdout
    assert text in done.stdout
    assert done.stdout.count("fatal") <= (2 if case[2] == 0 and "freeze" in case[1] else 1)
    assert code == 0 or "leader: done" not in done.stdout
