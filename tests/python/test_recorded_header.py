"""What the header tells the judge about the run itself."""

import contextlib

import gradparity
import pytest
import torch
import toy
from gradparity.adapters import cuda
from gradparity.capture.reader import read_steps
from safetensors.torch import load_file
from torch import nn


def headers(folder):
    return [files[0].header for files in read_steps(folder)]


class CodedError(Exception):
    code = None


@pytest.mark.parametrize("further_forward", [False, True])
@pytest.mark.parametrize(
    ("taken", "error", "early"),
    [(3, None, False), (2, None, True), (1, None, True), (2, SystemExit(0), True), (2, CodedError(), False)],
)
def test_a_loop_that_ends_early_by_itself_says_so_in_its_last_file(tmp_path, taken, error, early, further_forward):
    model = toy.Model()
    with contextlib.suppress(SystemExit, CodedError), gradparity.record(tmp_path, model, start=1, steps=3):
        toy.train(model, toy.adamw(model), steps=1 + taken)
        if further_forward:
            toy.loss_of(model)
        if error:
            raise error
    found = headers(tmp_path)
    assert {header["last_step"] for header in found} == {3}
    assert [header["step"] for header in found if header.get("ended_early")] == ([taken] if early else [])
    assert torch.equal(load_file(toy.read(tmp_path, taken).path)["updated/head.weight"], model.head.weight)
    assert len(list(tmp_path.iterdir())) == len(found)


def test_a_replay_is_asked_for_the_steps_that_it_replays(tmp_path):
    model = toy.Model()
    with gradparity.record(tmp_path / "run", model, steps=5) as recording:
        toy.train(model, toy.adamw(model), recording.log, steps=2)
    replayed = gradparity.replay(tmp_path / "run", model, toy.replay_loss, tmp_path)
    for folder in (replayed.reference, replayed.truth):
        assert [(header["last_step"], header.get("ended_early")) for header in headers(folder)] == [(1, None)] * 2


def test_every_step_has_its_warnings_its_device_and_the_optimizers_strangers(tmp_path, capsys):
    model = toy.Model()
    model.blocks.append(nn.Dropout(0.1))
    strangers = [nn.Parameter(torch.ones(1)) for _ in range(2)]
    groups = [{"params": [model.head.weight, *strangers]}, {"params": [model.embed.weight], "lr": 0.5}]
    with gradparity.record(tmp_path, model, steps=2):
        toy.train(model, torch.optim.SGD(groups))
    assert capsys.readouterr().err.count("SGD holds 2 tensors") == 1
    for header in headers(tmp_path):
        dropout, held = header["warnings"]
        assert dropout.startswith("dropout is on") and held.startswith("SGD holds 2 tensors")
        entries = [(entry["parameters"], entry.get("others")) for entry in header["optimizers"]]
        assert entries == [(["head.weight"], 2), (["embed.weight"], None)]
        assert header["device"] == "cpu"


@pytest.fixture
def switches(monkeypatch):
    """The real TF32 switches, at their defaults, with the CPU standing in for the GPU."""
    monkeypatch.setattr(cuda, "_DEVICE", "cpu")
    backends = torch.backends
    found = {"matmul": backends.cuda.matmul, "conv": backends.cudnn.conv, "rnn": backends.cudnn.rnn}
    before = {name: switch.fp32_precision for name, switch in found.items()}
    yield found
    for name, switch in found.items():
        switch.fp32_precision = before[name]


LAYERS = {"linear": lambda: nn.Linear(4, 4), "conv": lambda: nn.Conv1d(3, 3, 1), "rnn": lambda: nn.GRU(4, 4)}


def layer_loss(layer, batch):
    return layer(batch["input"])[0].square().mean()


def record_layer(folder, kind, dtype=torch.float32, **options):
    layer = LAYERS[kind]().to(dtype)
    with gradparity.record(folder, layer, **options):
        layer_loss(layer, {"input": torch.ones(2, 3, 4, dtype=dtype)}).backward()
    return toy.read(folder).header["precision"].get("tf32", False)


@pytest.mark.parametrize(
    ("kind", "changed", "declared"),
    [
        ("linear", {}, False),
        ("linear", {"matmul": "tf32"}, True),
        ("conv", {}, True),
        ("conv", {"conv": "ieee"}, False),
        ("rnn", {}, True),
        ("rnn", {"rnn": "ieee"}, False),
    ],
)
def test_tf32_is_declared_where_an_fp32_module_uses_it(tmp_path, switches, kind, changed, declared):
    for name, value in changed.items():
        switches[name].fp32_precision = value
    assert record_layer(tmp_path / "fp32", kind) == declared
    assert not record_layer(tmp_path / "bf16", kind, torch.bfloat16)
    assert not record_layer(tmp_path / "fp64", kind, torch.float64, precision={"tf32": True})


def test_a_replay_uses_the_candidates_tf32_for_its_reference_alone(tmp_path, switches):
    def allowed():
        return [name for name, switch in switches.items() if switch.fp32_precision == "tf32"]

    def loss(layer, batch):
        seen.append(allowed())
        return layer_loss(layer, batch)

    switches["matmul"].fp32_precision, switches["conv"].fp32_precision = "tf32", "ieee"
    record_layer(tmp_path / "run", "linear")
    switches["matmul"].fp32_precision, switches["conv"].fp32_precision = "none", "tf32"
    seen = []
    replayed = gradparity.replay(tmp_path / "run", LAYERS["linear"](), loss, tmp_path, truth=torch.float32)
    assert seen == [["matmul", "rnn"], []]
    assert allowed() == ["conv", "rnn"] and switches["matmul"].fp32_precision == "none"
    declared = [toy.read(folder).header["precision"].get("tf32") for folder in (replayed.reference, replayed.truth)]
    assert declared == [True, None]


def test_a_replay_without_a_gpu_says_that_it_lacks_tf32(tmp_path):
    assert not record_layer(tmp_path / "cpu", "conv")
    assert record_layer(tmp_path / "run", "conv", precision={"tf32": True})
    header = toy.read(gradparity.replay(tmp_path / "run", LAYERS["conv"](), layer_loss, tmp_path).reference).header
    assert header["precision"]["tf32"] and "TF32" in header["warnings"][0]


@pytest.mark.parametrize("own", ["highest", "high", "medium"])
def test_pytorchs_older_switches_stay_readable_in_a_replay_and_are_restored(tmp_path, switches, own):
    def older():
        backends = torch.backends
        return torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32

    def loss(layer, batch):
        seen.append(older()[1:])
        return layer_loss(layer, batch)

    seen = []
    try:
        torch.set_float32_matmul_precision("high")
        record_layer(tmp_path / "run", "linear")
        torch.set_float32_matmul_precision(own)
        gradparity.replay(tmp_path / "run", LAYERS["linear"](), loss, tmp_path)
        assert (seen, older()) == ([(True, True), (False, False)], (own, own != "highest", True))
    finally:
        torch.set_float32_matmul_precision("highest")
