"""`bisect SCENARIO` on the real engine. catalogue.py does the same for every fault."""

import json
import signal
import subprocess
from pathlib import Path

import catalogue
import jsonschema
import pytest

SCHEMA = json.loads((Path(__file__).parents[2] / "reports" / "report.schema.json").read_text())
MODEL = {"family": "llama", "dim": 16, "layers": 3, "heads": 4, "ffn": 24, "vocab": 31}


@pytest.fixture
def scenario(tmp_path):
    path = tmp_path / "scenario.json"
    data = {"batch": 12, "sequence": 8}
    path.write_text(json.dumps({"model": MODEL, "data": data, "layouts": ["fsdp=3,tp=4,sp"], "precisions": ["bf16"]}))
    return path


def test_twelve_ranks_shrink_to_two(gradparity, scenario, tmp_path):
    out = tmp_path / "out.json"
    done = gradparity("bisect", scenario, "--fault", "local_clip_norm", "--out", out, "--json", "-", code=1)
    report = json.loads(done.stdout)
    jsonschema.validate(report, SCHEMA)
    found = report["bisection"]
    assert [(found[when]["ranks"], found[when]["layers"]) for when in ("before", "after")] == [(12, 3), (2, 1)]
    assert (found["stage"], found["kind"], found["needs"]) == ("clipping", "logic", ["fsdp or tp"])
    assert "without sp: wrong_clip_norm" in done.stderr
    assert "wrong_clip_norm" in gradparity("run", out, code=1).stdout


@pytest.mark.parametrize(("name", "kind"), [("narrow_reduce", "precision"), ("detached_module", "logic")])
def test_the_smallest_case_fails_with_the_fault_and_passes_without(tmp_path, name, kind):
    found = catalogue.shrink(next(fault for fault in catalogue.faults() if fault["name"] == name), tmp_path)
    assert found["problems"] == []
    assert found["kind"] == kind


def test_a_passing_scenario_writes_nothing(gradparity, scenario, tmp_path):
    assert "nothing to bisect" in gradparity("bisect", scenario, "--out", tmp_path / "out.json", code=0).stdout
    assert not (tmp_path / "out.json").exists()


def test_a_budget_keeps_a_case_that_fails(gradparity, scenario, tmp_path):
    out = tmp_path / "out.json"
    done = gradparity("bisect", scenario, "--fault", "local_clip_norm", "--budget", "0.001", "--out", out, code=1)
    assert "budget" in done.stdout
    assert json.loads(out.read_text())["layouts"] == ["fsdp=3,tp=4,sp"]


def test_an_interrupt_keeps_the_best_case(gradparity, scenario, tmp_path):
    out = tmp_path / "out.json"
    command = gradparity.command_line("bisect", scenario, "--fault", "local_clip_norm", "--out", out, "--json", "-")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        next(line for line in job.stderr if "without sp" in line)
        job.send_signal(signal.SIGINT)
        report = json.loads(job.communicate(timeout=60)[0])
    assert job.returncode == 1
    assert report["bisection"]["after"]["ranks"] < 12
    gradparity("run", out, "--expect", code=0)


def test_under_mpirun_all_processes_follow_the_search(gradparity, scenario):
    flags = ["--layout", "ddp=3", "--fault", "missing_sync", "--json", "-"]
    report = json.loads(gradparity("bisect", scenario, *flags, code=1, ranks=3).stdout)
    assert (report["backend"], report["bisection"]["smallest"]["layouts"]) == ("mpi", ["ddp=2"])
