"""The examples pass when correct, and are named when broken."""

import importlib
import os
import subprocess
import sys

import gradparity
import pytest
import toy
from launch import ENVIRONMENT, ROOT, launch

EXAMPLES = ROOT / "examples" / "recorder"
MISTAKES = {
    "gpt2_fsdp2": ("double_reduction", "transformer.h."),
    "lora_after_sharding": ("missing_sync", ".lora_"),
    "llama_tp_sp": ("missing_sync", "model.norm.weight"),
    "accelerate_loop": ("not_updated", "transformer."),
    "fsdp1_to_fsdp2": ("wrong_clip_norm", ""),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def sharded(folder):
    results = launch("example_cases", 2, folder)
    return lambda name: results(name) and folder / name


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.mark.parametrize("name", MISTAKES)
def test_an_example_passes_and_its_mistake_is_named(example, sharded, tmp_path, name):
    reference = sharded("fsdp2_autocast") if name == "fsdp1_to_fsdp2" else tmp_path
    if reference is tmp_path:
        example(name).train(tmp_path)
    (run,) = gradparity.assert_parity(reference, sharded(name)).runs
    assert {"state", "data", "loss", "gradients", "update"} <= set(run.checked)

    report = gradparity.diff(reference, sharded(f"{name}.broken"))
    cause, part = MISTAKES[name]
    assert report.cause == cause, report
    assert report.findings[0].tensors and all(part in key for key in report.findings[0].tensors)


def test_a_replay_stands_in_for_the_second_run(example, sharded, tmp_path):
    judge = example("replay_gpt2").judge
    assert judge(sharded("gpt2_fsdp2"), tmp_path / "right").passed
    assert toy.read(tmp_path / "right" / "truth").header["precision"]["floor"] == "fp32"
    assert judge(sharded("gpt2_fsdp2.broken"), tmp_path / "broken").cause == "double_reduction"


def test_adam_mini(example, sharded, tmp_path):
    example("adam_mini_fsdp2").train(tmp_path)
    assert "update" in gradparity.assert_parity(tmp_path, sharded("adam_mini_fsdp2")).runs[0].checked


def test_an_example_runs_under_torchrun(sharded, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*launcher, EXAMPLES / "gpt2_fsdp2.py", tmp_path / "fsdp"]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("gradparity: recording steps 0 to 1 of fsdp=2") == 1
    gradparity.assert_parity(sharded("gpt2_fsdp2"), tmp_path / "fsdp")
