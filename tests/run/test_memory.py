"""A run's memory does not grow with its steps, it economises where it must, and says what would fit."""

import json
import os
import re
import resource
import subprocess

import pytest

SMALL = {"model": {"family": "llama"}, "layouts": ["ddp=4"], "precisions": ["fp32"]}
# 13 million parameters
WIDE = {"model": {"family": "llama", "dim": 512, "ffn": 1376, "layers": 4}, "data": {"sequence": 4}}
WIDE |= {"layouts": ["fsdp=2"], "precisions": ["bf16"]}


@pytest.fixture
def run(gradparity, tmp_path):
    """Gives the report or the refusal, and the peak in bytes."""

    def go(scenario, *flags, code=0, mib=None, ranks=None):
        (tmp_path / "scenario.json").write_text(json.dumps(scenario))
        command = gradparity.command_line("run", "scenario.json", *flags, "--json", "report.json", ranks=ranks)
        # Threads' stacks count towards this limit, and there are as many as cores.
        few = {"OMP_NUM_THREADS": "2", "GRADPARITY_THREADS": "2"}
        limit = mib and (lambda: resource.setrlimit(resource.RLIMIT_DATA, (mib << 20,) * 2))
        with (tmp_path / "said").open("w") as said:
            child = subprocess.Popen(
                command, cwd=tmp_path, stdout=said, stderr=said, preexec_fn=limit, env=os.environ | few
            )
            _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        words = (tmp_path / "said").read_text()
        assert child.returncode == code, words
        return words if code == 2 else json.loads((tmp_path / "report.json").read_text()), usage.ru_maxrss << 10

    return go


def test_twenty_steps_take_about_the_memory_of_two(run):
    two, twenty = (run(SMALL | {"train": {"steps": steps}})[1] for steps in (2, 20))
    assert twenty <= 1.3 * two


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("model", [{}, {"experts": 4}], ids=["dense", "experts"])
def test_a_late_fault_is_named_as_diff_names_it_from_the_saved_steps(gradparity, run, tmp_path, ranks, model):
    fault = {"name": "scaled_gradient", "ranks": [1], "step": 4}
    scenario = {"model": {"family": "llama", **model}, "train": {"steps": 6}, "faults": [fault]}
    report, _ = run(SMALL | scenario | {"layouts": ["fsdp=2"]}, "--capture", "out", code=1, ranks=ranks)
    (ours,) = report["runs"]
    assert (ours["findings"][0]["cause"], ours["findings"][0]["step"]) == ("wrong_scale", 4)
    truth, reference, candidate = (ours["captures"][side] for side in ("truth", "reference", "candidate"))
    done = gradparity("diff", reference, candidate, "--truth", truth, "--json", "-", code=1, cwd=tmp_path)
    (again,) = json.loads(done.stdout)["runs"]
    assert (again["findings"], again["tensors"]) == (ours["findings"], ours["tensors"])


def test_steps_wait_in_tmpdir_and_leave_nothing_there(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    run(SMALL)
    assert "TMPDIR" in run(SMALL | {"train": {"steps": 3}}, code=2)[0]
    (tmp_path / "scratch").mkdir()
    run(SMALL | {"train": {"steps": 3}})
    assert not list((tmp_path / "scratch").iterdir())


def test_sketches_take_over_where_whole_captures_would_not_fit(run):
    report, _ = run(WIDE, mib=1200)
    assert any(note.startswith("sketches are judged") for note in report["notes"])
    assert "ulimit -d" in run(WIDE, "--no-sketch", code=2, mib=1200)[0]


def test_under_mpirun_the_leaders_choice_holds_for_all_ranks(gradparity, tmp_path):
    (tmp_path / "scenario.json").write_text(json.dumps(WIDE | {"train": {"steps": 1}}))
    *launcher, program = gradparity.command_line(ranks=2)
    script = '[ "$OMPI_COMM_WORLD_RANK" = 0 ] && ulimit -d 1100000; exec "$0" run scenario.json --capture out'
    done = subprocess.run([*launcher, "sh", "-c", script, program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "sketches are judged" in done.stdout, done.stderr
    assert (tmp_path / "out" / "fsdp=2-bf16" / "step0.rank1.safetensors").stat().st_size < 2 << 20


def test_a_refusal_names_the_layers_that_fit(run):
    deep = WIDE | {"model": WIDE["model"] | {"layers": 64}}
    layers = int(re.search(r"--layers (\d+)", run(deep, code=2, mib=1000)[0])[1])
    run(deep, "--layers", layers, mib=1000)
    run(deep, "--layers", 2 * layers, code=2, mib=1000)


def test_where_no_number_of_layers_fits_all_runs_one_run_is_named(run):
    scenario = {"model": WIDE["model"] | {"layers": 64, "vocab": 12000}, "data": {"sequence": 4}}
    flags = re.search(r"give (--layers \d+ --layout \S+ --precision \w+)", run(scenario, code=2, mib=1200)[0])[1]
    run(scenario, *flags.split(), mib=1200)


def test_sketches_do_not_take_a_shard_without_tokens_for_one_that_stood_still(run, tmp_path):
    (tmp_path / "ids.json").write_text(json.dumps([7 * i % 11 for i in range(600)]))
    fault = {"name": "scaled_learning_rate", "factor": 10, "parameters": ["embed"]}
    scenario = {
        "model": {"family": "llama", "vocab": 5000},
        "data": "ids.json",
        "layouts": ["fsdp=2"],
        "faults": [fault],
    }
    report, _ = run(
        SMALL | scenario | {"train": {"optimizer": {"name": "adamw", "weight_decay": 0}}}, "--sketch", code=1
    )
    assert report["runs"][0]["findings"][0]["cause"] == "wrong_update"


def test_an_fp32_truth_gives_bf16_the_same_bounds(run):
    scenario = SMALL | {"layouts": ["tp=2"], "precisions": ["bf16"]}
    exact, lean = (run(scenario | {"capture": {"truth": truth}})[0]["runs"][0] for truth in ("fp64", "fp32"))
    assert lean["bounds"] == "measured"
    assert lean["power"]["overall"] == pytest.approx(exact["power"]["overall"], rel=0.05)
    assert "capture.truth" in run(SMALL | {"precisions": ["fp64"], "capture": {"truth": "fp32"}}, code=2)[0]
