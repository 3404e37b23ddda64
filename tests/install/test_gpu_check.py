"""scripts/gpu-check claims success only for what ran on a GPU."""

import importlib
import json
from pathlib import Path

import pytest


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "bench" / "gpu")
    return importlib.import_module("main")


@pytest.fixture
def run(checks, monkeypatch, tmp_path):
    """Runs a part for each list of outcomes, over the results of an earlier run."""
    (tmp_path / "out.json").write_text('{"status": "ok"}')

    def run(*parts, gpus=1):
        for index, outcomes in enumerate(parts):

            def part(host, scratch, outcomes=outcomes):
                for outcome in outcomes:
                    if not isinstance(outcome, str):
                        raise outcome
                    yield checks.Result("a check", outcome)

            monkeypatch.setitem(checks.PARTS, str(index), part)
        names = [str(index) for index in range(len(parts))]
        return checks.run_parts(names, checks.Host(tmp_path, gpus, []), tmp_path / "out.json", {})

    run.saved = lambda: json.loads((tmp_path / "out.json").read_text())
    return run


@pytest.mark.parametrize(
    ("outcomes", "gpus", "code", "status"),
    [
        (["ok"], 1, 0, "ok"),
        (["ok"], 0, 3, "not run"),
        (["ok", "not run"], 1, 3, "not run"),
        (["failed", "not run"], 0, 1, "failed"),
        (["ok", ImportError("no such package")], 1, 1, "failed"),
    ],
)
def test_the_exit_code_and_the_file_agree(run, outcomes, gpus, code, status):
    assert run(outcomes, ["ok"], gpus=gpus) == code
    assert run.saved()["status"] == status
    assert [len(part["checks"]) for part in run.saved()["parts"].values()] == [len(outcomes), 1]


@pytest.mark.parametrize("done", [[], ["ok"]])
def test_a_run_that_is_stopped_keeps_its_results_and_says_so(run, done):
    with pytest.raises(KeyboardInterrupt):
        run([*done, KeyboardInterrupt()])
    assert run.saved()["status"] == "unfinished" and len(run.saved()["parts"]["0"]["checks"]) == len(done)


@pytest.mark.parametrize("part", ["mpi", "nccl"])
def test_a_back_end_that_was_not_built_has_not_run(checks, monkeypatch, tmp_path, part):
    monkeypatch.setattr(checks.engine_parts, "run", lambda *command: (3, "this build has no MPI"))
    assert checks.run_parts([part], checks.Host(tmp_path, 1, []), tmp_path / "out.json", {}) == 3
