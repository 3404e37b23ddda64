"""Runs the built program as a user would."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("GRADPARITY_BUILD", ROOT / "build"))
PROGRAM = os.environ.setdefault("GRADPARITY_PROGRAM", str(BUILD / "bin" / "gradparity"))

# Nothing here leaves the machine.
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMPI_MCA_pml="ob1", OMPI_MCA_btl="self,sm", HF_HUB_OFFLINE="1")
# PyTorch loads MPI, and with it UCX, whose hooks for a network cost each process 0.4 s.
os.environ["UCX_MEM_EVENTS"] = "no"


def command_line(*args, ranks=None):
    launcher = []
    if ranks:
        launcher = [str(Path(sys.executable).with_name("mpirun")), "--oversubscribe", "-n", str(ranks)]
        launcher += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return [*launcher, PROGRAM, *map(str, args)]


@pytest.fixture(scope="session")
def gradparity():
    """Runs the program, under mpirun if `ranks` is given, and checks the exit code if `code` is."""

    def run(*args, code=None, cwd=None, ranks=None):
        done = subprocess.run(
            run.command_line(*args, ranks=ranks), cwd=cwd, capture_output=True, text=True, timeout=600
        )
        assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    run.command_line = command_line
    return run


@pytest.fixture(scope="module", autouse=True)
def no_empty_openmp_files():
    """A process that a test kills, or whose files it limits, may leave OpenMP's registration file empty.

    The next process to get the same id would map that, and die of SIGBUS as it starts.
    """
    start = time.time()
    yield
    for file in Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_*_{os.getuid()}"):
        with contextlib.suppress(FileNotFoundError):
            status, is_running = file.stat(), Path("/proc", file.name.split("_")[-2]).exists()
            if status.st_size == 0 and status.st_mtime >= start - 1 and not is_running:
                file.unlink()


def pytest_addoption(parser):
    parser.addoption("--basic-jobs", action="store_true", help="of tests/jobs, run the first case of each basic test")


def pytest_collection_modifyitems(config, items):
    """The longest file goes first, so that parallel workers do not wait for it at the end."""
    if config.getoption("--basic-jobs"):
        basic = {item.function: item for item in reversed(items) if item.get_closest_marker("basic")}
        rest = [item for item in items if item.path.parent.name == "jobs" and basic.get(item.function) is not item]
        config.hook.pytest_deselected(items=rest)
        items[:] = [item for item in items if item not in rest]
    items.sort(key=lambda item: item.path.name != "test_selftest.py")
