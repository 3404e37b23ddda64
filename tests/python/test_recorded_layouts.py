"""Layouts are found, the training is untouched, and the judge names what was broken."""

import gradparity
import layout_cases
import pytest
import torch
import toy
from gradparity.capture.reader import assemble, read_steps
from launch import launch

DATA, TWO_DATA = "{}:data=4", "replicate:data=2 shard:data=2"
MESHES = {
    "plain": DATA.format("dp"),
    **dict.fromkeys(["ddp", "ddp_accumulating", "ddp_compiled", "ddp_zero"], DATA.format("ddp")),
    **dict.fromkeys(["fsdp1", "fsdp1_original", "fsdp1_tied", "fsdp1_bf16", "ddp_inside_fsdp"], DATA.format("fsdp")),
    **dict.fromkeys(["fsdp2", "fsdp2_tied", "fsdp2_bf16", "fsdp2_wrapped"], DATA.format("fsdp")),
    **dict.fromkeys(["fsdp1_hybrid", "fsdp2_hybrid"], TWO_DATA),
    **dict.fromkeys(["tp", "tp_sp"], "tp:tensor=4"),
    **dict.fromkeys(["fsdp_tp", "fsdp_tp_sp", "fsdp1_over_tp", "ddp_over_tp"], "dp:data=2 tp:tensor=2"),
    "by_hand": "rows:data=2 heads:tensor=2",
}
FAULTS = {
    "shards_averaged": {"cause": "double_reduction", "axis": "fsdp"},
    "inner_module_called": {"cause": "missing_sync", "axis": "ddp"},
    "fsdp1_never_reduced": {"cause": "missing_sync", "axis": "fsdp"},
    "fsdp1_local_norm": {"cause": "wrong_clip_norm"},
    "replicas_not_reduced": {"cause": "missing_sync", "axis": "replicate"},
    "scale_behind_hand_clip": {"cause": "wrong_scale", "factor": pytest.approx(3, rel=1e-3)},
    "narrow_reduce": {"cause": "cast_mismatch"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def results(folder):
    return launch("layout_cases", layout_cases.WORLD, folder)


def replayed(name, folder, out):
    model = toy.Model(tied="tied" in name)
    return gradparity.replay(folder / name, model, toy.replay_loss, out, optimizer=toy.adamw)


def test_every_job_has_an_expectation():
    assert {*MESHES, *FAULTS} == set(layout_cases.JOBS)


@pytest.mark.parametrize("name", layout_cases.JOBS)
def test_recording_changes_no_bit_and_calls_no_collective(results, name):
    assert results(name) == [{"identical": True, "extra_collectives": 0}] * layout_cases.WORLD


@pytest.mark.parametrize("name", MESHES)
def test_the_mesh_and_the_whole_weights_are_found(results, folder, name):
    results(name)
    files = next(read_steps(folder / name))
    assert " ".join("{name}:{role}={size}".format(**axis) for axis in files[0].header["mesh"]) == MESHES[name]
    weights = dict(toy.Model(tied="tied" in name).named_parameters())
    assert {key for file in files for key in file.entries if key.startswith("param/")} == {
        f"param/{n}" for n in weights
    }
    for label, weight in weights.items():
        assert torch.equal(assemble(files, f"param/{label}"), weight), label


@pytest.mark.parametrize("name", MESHES)
def test_every_rank_lists_all_that_the_optimizer_holds(results, folder, name):
    results(name)
    names = sorted(label for label, _ in toy.Model(tied="tied" in name).named_parameters())
    for file in (file for files in read_steps(folder / name) for file in files):
        (entry,) = file.header["optimizers"]
        assert (sorted(entry["parameters"]), entry.get("others")) == (names, None)


@pytest.mark.parametrize("name", [name for name in MESHES if "bf16" not in name])
def test_a_correct_layout_passes_against_a_run_of_its_own(results, folder, tmp_path, name):
    results(name)
    model = toy.Model(tied="tied" in name)
    optimizer = toy.adamw(model)
    with gradparity.record(tmp_path, model, optimizer, steps=2, activations=layout_cases.SUBLAYERS) as recording:
        toy.train(model, optimizer, recording.log, clip=None if name.endswith("over_tp") else toy.clip)
    (run,) = gradparity.assert_parity(tmp_path, folder / name).runs
    assert {"state", "data", "loss", "gradients", "update"} <= set(run.checked)


@pytest.mark.parametrize("name", MESHES)
def test_a_correct_layout_passes_its_replay(results, folder, tmp_path, name):
    results(name)
    (run,) = replayed(name, folder, tmp_path).assert_parity().runs
    assert run.bounds == "measured"
    assert {"gradients", "update"} <= set(run.checked)
    assert {"state", "data"} <= set(run.unchecked) - set(run.checked)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(results, folder, tmp_path, name):
    results(name)
    report = replayed(name, folder, tmp_path).diff()
    assert report.verdict == "fail", report
    assert {field: getattr(report.findings[0], field) for field in FAULTS[name]} == FAULTS[name], report


@pytest.mark.parametrize("kind", ["", ".sketched"])
@pytest.mark.parametrize("name", MESHES)
def test_a_correct_layout_balances_in_every_gradient(results, folder, name, kind):
    results(name)
    report = gradparity.inspect(folder / (name + kind))
    assert report.passed, report
    (run,) = report.runs
    weights = dict(toy.Model(tied="tied" in name).named_parameters())
    assert {tensor.key for tensor in run.tensors if tensor.step == 1} >= {f"balance/{label}" for label in weights}
    assert run.power.balance < 1e-5


@pytest.mark.parametrize("name", MESHES)
def test_sketches_pass_against_whole_tensors_of_another_layout(results, folder, tmp_path, name):
    results(name)
    own = replayed(name, folder, tmp_path)
    (run,) = gradparity.assert_parity(own.reference, folder / f"{name}.sketched", truth=own.truth).runs
    assert {"balance", "gradients", "update"} <= set(run.checked)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_from_sketches(results, folder, tmp_path, name):
    results(name)
    own, sketched = replayed(name, folder, tmp_path), folder / f"{name}.sketched"
    reports = [gradparity.diff(own.reference, sketched, truth=own.truth)]
    reports += [gradparity.inspect(sketched)] if name != "scale_behind_hand_clip" else []
    for report in reports:
        assert report.verdict == "fail", report
        assert {field: getattr(report.findings[0], field) for field in FAULTS[name]} == FAULTS[name], report


def test_a_factor_of_all_gradients_is_reported_and_left_to_a_reference(results, folder):
    results("scale_behind_hand_clip")
    (run,) = gradparity.inspect(folder / "scale_behind_hand_clip").runs
    assert "0.75 times the sum" in run.unchecked["scale"]


@pytest.mark.parametrize("name", ["fsdp1", "fsdp1_hybrid", "fsdp2", "fsdp2_hybrid", "fsdp2_wrapped"])
def test_the_trace_has_each_gradient_once_per_axis_and_microbatch(results, folder, name):
    results(name)
    header = toy.read(folder / name, rank=1).header
    carried = [
        (key, axis, call["microbatch"])
        for call in header["collectives"]
        for key in call.get("keys", ())
        for axis in call["axes"]
    ]
    keys = [f"grad/{label}" for label, _ in toy.Model().named_parameters()]
    microbatches = range(2 if name == "fsdp2" else 1)
    assert sorted(carried) == sorted((k, a["name"], m) for k in keys for a in header["mesh"] for m in microbatches)


def test_the_trace_has_functional_collectives(results, folder):
    results("fsdp_tp_sp")
    calls = toy.read(folder / "fsdp_tp_sp").header["collectives"]
    seen = {(call["op"], *call["axes"], call["phase"]) for call in calls}
    assert {
        ("reduce_scatter", "tp", "forward"),
        ("all_gather", "tp", "backward"),
        ("all_gather", "dp", "forward"),
    } <= seen


def test_the_norm_of_sharded_gradients_is_the_whole_norm(results, folder):
    results("fsdp2_hybrid")
    files = next(read_steps(folder / "fsdp2_hybrid"))
    whole = torch.cat([assemble(files, f"grad/{name}").flatten() for name, _ in toy.Model().named_parameters()])
    assert [toy.value(file, "grad_norm").item() for file in files] == pytest.approx([whole.norm().item()] * 4, rel=1e-5)


def test_a_clip_between_two_updates_has_its_own_norm(results, folder):
    norms = results("clip_between_updates")[0]
    file = toy.read(folder / "clip_between_updates")
    assert [toy.value(file, f"grad_norm/{index}").item() for index in range(2)] == pytest.approx(norms, rel=1e-5)


def test_activations_are_placed_under_sequence_parallelism(results, folder):
    results("tp_sp")
    entries = toy.read(folder / "tp_sp", rank=3).entries
    for kind in ("activation", "activation_grad"):
        assert entries[f"{kind}/blocks.1"][0]["offset"] == [0, 6, 0]
        assert entries[f"{kind}/blocks.1.up"][0]["offset"] == [0, 0, 18]


def test_mixed_precision_is_read_from_the_policy(results, folder):
    for name in ("fsdp1_bf16", "fsdp2_bf16"):
        results(name)
        assert toy.read(folder / name).header["precision"] == {"compute": "bf16", "reduce": "fp32", "master": "fp32"}


def test_a_usual_name_gives_a_role_where_nothing_else_does(results):
    assert results("named_axes") == [{"pp": ["pipeline", False], "cp": ["context", False], "ep": ["data", True]}] * 4


def test_every_rank_refuses_a_folder_in_use(results):
    assert all("holds an earlier capture" in refusal for refusal in results("folder_in_use"))


def test_ranks_that_wait_for_one_that_raised_end_their_trace_with_that_call(results, folder):
    assert results("one_rank_raises")[2] == "ZeroDivisionError"
    headers = [file.header for file in next(read_steps(folder / "one_rank_raises"))]
    assert headers[2]["aborted"] == "ZeroDivisionError: the user's own"
    assert [header["collectives"][-1]["op"] for header in headers] == ["barrier", "barrier", "all_reduce", "barrier"]
