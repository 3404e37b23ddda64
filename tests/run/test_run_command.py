"""`gradparity run`, as a user types it."""

import json
import resource
import subprocess
from pathlib import Path

import pytest

SCENARIOS = Path(__file__).resolve().parents[2] / "scenarios"
QUICKSTART = SCENARIOS / "quickstart.json"
TINY = {"family": "llama", "dim": 16, "layers": 1, "heads": 4, "ffn": 22, "vocab": 31, "qk_norm": True}


@pytest.fixture
def run(gradparity, tmp_path):
    """Runs a scenario, and returns its report."""

    def run(scenario, *args, code, ranks=None):
        gradparity("run", scenario, *args, "--json", tmp_path / "report.json", code=code, ranks=ranks)
        return json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.fixture
def scenario(tmp_path):
    def write(**fields):
        path = tmp_path / "scenario.json"
        base = {"model": TINY, "data": {"sequence": 8}, "precisions": ["fp32"], "layouts": ["fsdp=2"]}
        path.write_text(json.dumps(base | fields))
        return path

    return write


def test_the_quickstart_passes_with_the_same_numbers_on_threads_and_mpi(run, tmp_path):
    threads = run(QUICKSTART, code=0)
    assert (tmp_path / "report.json").stat().st_size < 1_000_000
    assert [r["verdict"] for r in threads["runs"]] == ["pass"] * 21
    assert all(not r["unchecked"] for r in threads["runs"])
    mpi = run(QUICKSTART, "--ordered-sums", code=0, ranks=4)
    assert (threads["backend"], mpi["backend"]) == ("threads", "mpi")
    assert [r["tensors"] for r in mpi["runs"]] == [r["tensors"] for r in threads["runs"]]


def test_the_quickstart_passes_on_mpis_own_collectives(run):
    assert [r["verdict"] for r in run(QUICKSTART, code=0, ranks=4)["runs"]] == ["pass"] * 21


@pytest.mark.parametrize(
    "path",
    sorted(set(SCENARIOS.rglob("*.json")) - {QUICKSTART, SCENARIOS / "scenario.schema.json"}),
    ids=lambda p: p.stem,
)
def test_each_scenario_has_its_expected_outcome_on_threads(run, path):
    report = run(path, "--expect", code=0)
    assert report["verdict"] == ("fail" if ".broken" in path.name else "pass")


@pytest.mark.parametrize(
    ("fault", "cause", "refused"),
    [
        ("double_all_reduce", "double_reduction", {"single"}),
        ("missing_sync", "missing_sync", {"single", "fsdp=4"}),
        ("local_clip_norm", "wrong_clip_norm", {"single", "ddp=4"}),
        ("narrow_reduce", "cast_mismatch", {"single"}),
    ],
)
def test_the_four_faults_are_named_wherever_they_apply(run, fault, cause, refused):
    for result in run(QUICKSTART, "--fault", fault, code=1)["runs"]:
        if result["layout"] in refused:
            assert result["verdict"] == "inconclusive" and "cannot apply" in result["reason"]
            continue
        assert result["findings"][0]["cause"] == cause
        if fault == "missing_sync":
            assert result["findings"][0]["axis"] == ("ddp" if "ddp" in result["layout"] else "tp")


def test_a_fault_that_applies_nowhere_is_refused(gradparity):
    done = gradparity("run", QUICKSTART, "--fault", "local_clip_norm", "--layout", "ddp=4", code=2)
    assert "local_clip_norm cannot apply" in done.stderr and not done.stdout


def test_a_fault_keeps_to_its_parameters_rank_and_step(run, scenario):
    fault = {"name": "scaled_gradient", "parameters": ["layers.0.mlp.up"], "ranks": [1], "step": 1, "factor": 3}
    finding = run(scenario(faults=[fault]), code=1)["runs"][0]["findings"][0]
    assert (finding["cause"], finding["step"], finding["rank"]) == ("wrong_scale", 1, 1)
    assert finding["tensors"] == ["grad/layers.0.mlp.up.weight"]
    assert finding["factor"] == pytest.approx(3, rel=1e-4)


def test_a_common_scale_error_of_one_percent_is_caught_in_bf16(run, scenario):
    path = scenario(**json.loads(QUICKSTART.read_text()) | {"faults": [{"name": "scaled_gradient", "factor": 1.01}]})
    for result in run(path, "--precision", "bf16", code=1)["runs"]:
        assert result["findings"][0]["factor"] == pytest.approx(1.01, abs=0.003)


@pytest.mark.parametrize("ranks", [None, 5])
def test_kept_captures_give_diff_the_same_finding(gradparity, run, tmp_path, ranks):
    flags = ["--layout", "fsdp=2,tp=2,sp", "--precision", "bf16", "--fault", "missing_sync"]
    result = run(QUICKSTART, *flags, "--capture", tmp_path / "kept", code=1, ranks=ranks)["runs"][0]
    reference, candidate, truth = (
        tmp_path / "kept" / name for name in ("reference-bf16", "fsdp=2,tp=2,sp-bf16", "truth")
    )
    assert len(list(candidate.iterdir())) == 4
    done = gradparity("diff", reference, candidate, "--truth", truth, "--json", "-", code=1)
    assert json.loads(done.stdout)["runs"][0]["findings"] == result["findings"]


def test_a_report_repeats_its_run(run, scenario, tmp_path):
    first = run(scenario(), "--fault", "mean_of_means", "--seed", "5", code=1)
    saved = (tmp_path / "report.json").rename(tmp_path / "saved.json")
    assert run(saved, code=1)["runs"] == first["runs"]


def test_expect_fails_on_another_outcome(gradparity, scenario):
    wrong_cause = scenario(faults=["never_clipped"], expect={"verdict": "fail", "cause": "missing_sync"})
    assert "wrong_clip_norm" in gradparity("run", wrong_cause, "--expect", code=1).stdout
    gradparity("run", scenario(expect={"verdict": "fail"}), "--expect", code=1)


@pytest.mark.parametrize("seed", range(8))
def test_attention_to_a_single_key_is_no_alarm(gradparity, scenario, tmp_path, seed):
    """The queries' and keys' gradients cancel, and what rounding leaves of them is often a clean multiple."""
    tiny = scenario(
        model=TINY | {"heads": 2, "kv_heads": 2},
        data={"batch": 1, "sequence": 1, "ragged": False},
        train={"steps": 1, "accumulation": 1},
        layouts=["tp=2"],
        precisions=["fp64", "fp32"],
        seed=seed,
    )
    runs = json.loads(gradparity("run", tiny, "--capture", tmp_path / "captures", "--json", "-").stdout)["runs"]
    folders = runs[1]["captures"]
    runs += json.loads(gradparity("diff", folders["reference"], folders["candidate"], "--json", "-").stdout)["runs"]
    assert all(run["verdict"] == "pass" or "a gradient that cancels" in run.get("reason", "") for run in runs), runs


def test_a_pass_that_was_not_expected_is_red_in_every_format(gradparity, scenario, tmp_path):
    files = {flag: tmp_path / f"out.{flag}" for flag in ("json", "junit", "markdown", "html")}
    flags = [word for flag, file in files.items() for word in (f"--{flag}", file)]
    done = gradparity("run", scenario(expect={"cause": "missing_sync"}), "--expect", *flags, code=1)
    assert "FAIL  scenario: 1 of 1 run passed, which is not what the scenario expects" in done.stdout
    saved = json.loads(files["json"].read_text())
    assert (saved["verdict"], saved["unexpected"]) == ("pass", True)
    assert 'failures="1"' in files["junit"].read_text() and "<title>FAIL" in files["html"].read_text()
    assert files["markdown"].read_text().startswith("## gradparity: FAIL")
    gradparity("report", files["json"], code=1)
    gradparity("run", scenario(), "--expect", *flags, code=0)
    assert "unexpected" not in json.loads(files["json"].read_text())


def test_a_step_that_overflows_is_skipped_by_all_ranks(run, scenario):
    precision = {"compute": "fp16", "loss_scale": 2**21}
    result = run(scenario(precisions=[precision], train={"steps": 6}, layouts=["fsdp=2,tp=2"]), code=0)["runs"][0]
    skipped = [step.get("skipped", False) for step in result["steps"]]
    assert skipped[0] and not skipped[-1]


def test_adam_mini_reports_its_saving(run, scenario):
    saving = run(scenario(train={"optimizer": "adam_mini"}), code=0)["runs"][0]["optimizer_bytes"]
    assert all(0.5 < own / adamw < 0.6 for own, adamw in zip(saving["by_rank"], saving["adamw_by_rank"], strict=True))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"layouts": ["tp=3"]}, ["model.heads", "tp=3"]),
        ({"faults": ["mising_sync"]}, ["faults[0]", '"missing_sync"']),
        ({"faults": [{"name": "missing_sync", "ranks": [0]}]}, ["faults[0].ranks", "remove"]),
        ({"faults": [{"name": "narrow_reduce", "parameters": ["nothing"]}]}, ["faults[0].parameters", "fits no"]),
        ({"expect": {"cause": "wrong_scael"}}, ["expect.cause", '"wrong_scale"']),
        ({"model": {"family": "dit"}, "layouts": ["tp=2,sp"]}, ["layouts", "remove sp"]),
        ({"model": TINY | {"dim": 65536, "layers": 512}}, ["needs about", "shrink"]),
        (
            {
                "model": {"family": "dit"},
                "train": {
                    "optimizer": {"name": "adam_mini", "groups": [{"parameters": "patch_embed.weight", "by": "neuron"}]}
                },
            },
            ["patch_embed.weight", "convolution"],
        ),
    ],
)
def test_bad_input_is_refused_and_the_old_report_stays(gradparity, scenario, tmp_path, fields, words):
    report = tmp_path / "old.json"
    report.write_text("old")
    done = gradparity("run", scenario(**fields), "--json", report, code=2)
    assert all(word in done.stderr for word in ["scenario.json", *words]), done.stderr
    assert report.read_text() == "old"


def test_too_few_processes_are_refused_once(gradparity):
    done = gradparity("run", QUICKSTART, code=2, ranks=2)
    assert done.stderr.count("use mpirun -n 4") == 1


def test_a_capture_never_replaces_other_files(gradparity, scenario, tmp_path):
    notes = tmp_path / "kept" / "truth" / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    assert "notes.txt" in gradparity("run", scenario(), "--capture", tmp_path / "kept", code=2).stderr
    assert notes.read_text() == "mine"


def test_256_ranks_name_a_fault_on_one_of_them(gradparity, scenario):
    path = scenario(
        model=TINY,
        data={"batch": 64, "sequence": 4},
        train={"steps": 1, "accumulation": 1},
        layouts=["ddp=4,fsdp=16,tp=4,sp"],
        faults=[{"name": "local_clip_norm", "ranks": [133]}],
    )
    few_files = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))  # noqa: E731
    done = subprocess.run(
        gradparity.command_line("run", path, "--json", "-"), capture_output=True, preexec_fn=few_files
    )
    finding = json.loads(done.stdout)["runs"][0]["findings"][0]
    assert (done.returncode, finding["cause"], finding["rank"]) == (1, "wrong_clip_norm", 133)


def test_only_the_first_process_needs_the_files(gradparity, scenario, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    arguments = ["run", scenario().name, "--capture", "kept", "--json", "report.json"]
    line = gradparity.command_line(*arguments, ranks=1)
    program = line[-len(arguments) - 1]
    done = subprocess.run([*line, ":", "-n", "1", "--wdir", tmp_path / "elsewhere", program, *arguments], cwd=tmp_path)
    assert done.returncode == 0
    assert len(list((tmp_path / "kept" / "fsdp=2-fp32").iterdir())) == 4
    assert not list((tmp_path / "elsewhere").iterdir())


def test_threads_under_mpirun_run_once(gradparity, scenario):
    done = gradparity("run", scenario(), "--backend", "threads", "--json", "-", ranks=2, code=0)
    assert json.loads(done.stdout)["backend"] == "threads"


def test_a_fault_that_turns_out_to_do_nothing_is_no_pass(run, scenario):
    result = run(scenario(faults=["never_clipped"], train={"max_norm": 1000}), code=3)["runs"][0]
    assert "never_clipped changed nothing" in result["reason"]


def test_heads_that_straddle_shards_show_a_local_block_mean(run, scenario):
    fault = {"name": "local_block_mean", "parameters": ["*.wq"]}
    path = scenario(
        model=TINY | {"heads": 2}, train={"optimizer": "adam_mini"}, layouts=["fsdp=2", "fsdp=4"], faults=[fault]
    )
    whole_heads, halves = run(path, code=1)["runs"]
    assert whole_heads["refused"] and halves["findings"][0]["cause"] == "wrong_update"


def test_one_wrong_replica_among_many_is_no_missing_sync(run, scenario):
    fault = {"name": "scaled_gradient", "ranks": [13]}
    path = scenario(layouts=["ddp=32"], precisions=["bf16"], train={"steps": 1, "accumulation": 1}, faults=[fault])
    finding = run(path, code=1)["runs"][0]["findings"][0]
    assert (finding["cause"], finding["rank"]) == ("wrong_scale", 13)


def test_one_scaled_rank_of_many_is_blamed_alone(gradparity, tmp_path):
    fault = {"name": "scaled_gradient", "ranks": [5], "factor": 1.5}
    scenario = {"format": 1, "model": {"family": "llama"}, "data": {"batch": 128}, "train": {"steps": 1}}
    (tmp_path / "s.json").write_text(json.dumps(scenario | {"faults": [fault]}))
    flags = ("--layout", "fsdp=64", "--precision", "bf16", "--json", "-")
    [run] = json.loads(gradparity("run", tmp_path / "s.json", *flags, code=1).stdout)["runs"]
    assert [(found["cause"], found.get("rank")) for found in run["findings"]] == [("wrong_scale", 5)]


def test_data_parallel_layouts_are_sharp_in_bf16(run):
    layouts = ["--layout", "ddp=4", "--layout", "ddp=2,fsdp=2", "--precision", "bf16"]
    for result in run(QUICKSTART, *layouts, "--sketch", code=0)["runs"]:
        assert result["bounds"] == "same_bits" and result["power"]["weakest"] < 1e-3


def test_a_backward_pass_that_is_one_percent_off_is_named_at_its_block_in_a_large_model(run, tmp_path):
    fault = {"name": "scaled_backward", "factor": 1.01, "parameters": ["layers.1.mlp"]}
    scenario = {"model": {"family": "llama", "layers": 3, "vocab": 16384}, "train": {"steps": 1}, "faults": [fault]}
    (tmp_path / "s.json").write_text(json.dumps(scenario))
    [result] = run(tmp_path / "s.json", "--layout", "fsdp=2", "--precision", "bf16", "--sketch", code=1)["runs"]
    assert [(found["cause"], found["module"]) for found in result["findings"]] == [
        ("backward_divergence", "layers.1.mlp")
    ]
