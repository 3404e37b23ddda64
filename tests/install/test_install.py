"""The installed program, its archive, and programs outside the tree that link to it."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["GRADPARITY_PROGRAM"]).parents[1]
TOOLS = Path(sys.executable).parent


def call(*command, code=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """The archive, unpacked somewhere else than where it was made."""
    folder = tmp_path_factory.mktemp("archive")
    call(TOOLS / "cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder / "unpacked", filter="tar")
    return next((folder / "unpacked").iterdir())


def test_it_runs_from_any_folder_with_no_environment(prefix, tmp_path):
    data = prefix / "share" / "gradparity"
    assert (data / "scenarios/scenario.schema.json").exists() and (data / "reports/report.schema.json").exists()
    bare = {"cwd": tmp_path, "env": {}}
    assert "21 of 21" in call(prefix / "bin/gradparity", "run", data / "scenarios/quickstart.json", **bare).stdout
    assert "threads" in call(prefix / "bin/gradparity", "--version", **bare).stdout
    for program in (prefix / "bin").iterdir():
        assert str(BUILD) not in call("readelf", "-d", program).stdout.replace(str(program), "")


def test_the_installed_headers_are_the_documented_ones_and_those_that_they_need(prefix):
    include = prefix / "include" / "gradparity"
    installed = sorted(str(path.relative_to(include)) for path in include.rglob("*.h"))
    documented = re.findall(r"`((?:harness|reference)/[\w/]+\.h)`", (ROOT / "docs/install.md").read_text())
    needed = {name for header in installed for name in re.findall(r'#include "(.*)"', (include / header).read_text())}
    assert needed | set(documented) == set(installed)


def test_without_its_engine_it_says_what_is_missing(prefix, tmp_path):
    copy = shutil.copytree(prefix, tmp_path / "copy", symlinks=True)
    engine = copy / "bin" / "gradparity-engine"
    engine.write_bytes(engine.read_bytes().replace(b"libtorch_cpu.so", b"libtorch_xyz.so"))
    assert "libtorch_xyz.so" in call(copy / "bin/gradparity", "faults", code=3).stderr
    assert "missing_sync" in call(copy / "bin/gradparity", "explain").stdout


def test_programs_outside_the_tree_use_the_writer_the_judge_and_the_engine(prefix, tmp_path):
    source, build = shutil.copytree(ROOT / "examples" / "embed", tmp_path / "source"), tmp_path / "build"
    cache = (BUILD / "CMakeCache.txt").read_text().splitlines()
    compiler = next(line.split("=", 1)[1] for line in cache if line.startswith("CMAKE_CXX_COMPILER:"))
    call(
        TOOLS / "cmake",
        "-S",
        source,
        "-B",
        build,
        f"-DCMAKE_PREFIX_PATH={prefix}",
        f"-DCMAKE_CXX_COMPILER={compiler}",
        "-GNinja",
    )
    call(TOOLS / "cmake", "--build", build, "-j2")

    call(build / "trainer", tmp_path / "right")
    call(prefix / "bin/gradparity", "diff", tmp_path / "right/whole", tmp_path / "right/accumulated")
    assert "wrong_scale" in call(build / "trainer", tmp_path / "wrong", "--forget-to-divide", code=1).stdout

    runs = json.loads(call(build / "own_model", "run", source / "own_model.json", "--json", "-").stdout)["runs"]
    assert len({run["layout"] for run in runs}) == 7
    assert (
        "missing_sync"
        in call(build / "own_model", "run", source / "own_model.json", "--fault", "missing_sync", code=1).stdout
    )
