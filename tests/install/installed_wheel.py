"""The wheel, installed outside the checkout. Building it takes minutes, so only `scripts/wheel --check` runs these."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs.checking import SCRIPTS, environment, torchrun

WHEEL = Path(os.environ["GRADPARITY_WHEEL"])


def call(*command: object, code: int = 0, cwd: Path | None = None) -> str:
    """With no variable that could lead to the checkout or to another build."""
    hidden = ("GRADPARITY_", "PYTHONPATH", "LD_LIBRARY_PATH")
    variables = {name: value for name, value in environment().items() if not name.startswith(hidden)}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """An environment that has the wheel, and sees this one's PyTorch."""
    folder = tmp_path_factory.mktemp("venv")
    call(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", folder)
    call(folder / "bin/python", "-m", "pip", "install", "--no-index", "--ignore-installed", WHEEL, cwd=folder)
    return folder


def test_auditwheel_confirms_its_manylinux_tag() -> None:
    shown = " ".join(call(os.environ["GRADPARITY_AUDITWHEEL"], "show", WHEEL).split())
    tag = re.search(r'consistent with the following platform tag: "(manylinux_\w+)"', shown)
    assert tag and tag[1] in WHEEL.stem.split("-py3-none-")[1].split("."), shown


def test_it_loads_only_its_own_libraries_and_the_systems(venv: Path) -> None:
    package = Path(call(venv / "bin/python", "-c", "import gradparity as g; print(g.__path__[0])", cwd=venv).strip())
    assert package.is_relative_to(venv)
    for file in ("gradparity", "gradparity-fold.so", "gradparity-view.so", "gradparity-divert.so"):
        found = re.findall(r"(\S+) => (\S+)", call("ldd", package / "bin" / file))
        foreign = {name.split(".")[0] for name, path in found if not Path(path).is_relative_to(venv)}
        assert foreign <= {"libc", "libm", "libdl", "libpthread", "librt", "libstdc++", "libgcc_s"}


@pytest.mark.parametrize(("habits", "cause"), [("", None), ("too_large", "wrong_scale")])
def test_check_judges_a_job(venv: Path, tmp_path: Path, habits: str, cause: str | None) -> None:
    job = shutil.copytree(SCRIPTS, tmp_path / "job")
    command = torchrun(f"{job / 'plain_loop.py'} {habits}", python=venv / "bin/python")
    report = call(venv / "bin/gradparity", "check", "--json", "-", "--", *command, code=1 if cause else 0, cwd=job)
    run = json.loads(report)["runs"][0]
    assert [finding["cause"] for finding in run["findings"][:1]] == ([cause] if cause else [])
    assert "reference" in run["captures"] and "gradients" in run["checked"]
