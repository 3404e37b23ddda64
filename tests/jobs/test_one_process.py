"""A command that starts several ranks, in whatever way, is run as one process that sees one of the job's GPUs."""

import os
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from checking import SCRIPTS, Checked, framework_variables
from gradparity.launching.one_device import device_of, show_only

FRAMEWORKS = Path(os.environ.get("GRADPARITY_FRAMEWORKS", ""))
needs_frameworks = pytest.mark.skipif(not FRAMEWORKS.name, reason="scripts/test --frameworks runs these")


def own_ranks(way, python=sys.executable):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return [str(python), str(SCRIPTS / "own_ranks.py"), way, str(probe.getsockname()[1])]


@pytest.mark.basic
def test_a_script_that_spawns_its_ranks_gets_a_reference(tmp_path):
    Checked(tmp_path, own_ranks("spawn")).passes("gradients update")


def test_the_script_s_own_count_of_the_ranks_is_one_in_the_reference(tmp_path):
    assert Checked(tmp_path, own_ranks("processes"), BUG="1").fails("wrong_scale")["factor"] == 2


@needs_frameworks
def test_so_is_its_count_of_fabric_s_devices(tmp_path):
    command, variables = own_ranks("fabric", FRAMEWORKS / "bin/python"), framework_variables(FRAMEWORKS, "")
    assert Checked(tmp_path, command, BUG="1", MASTER_ADDR="127.0.0.1", **variables).fails("wrong_scale")["factor"] == 2


@pytest.mark.basic
@pytest.mark.parametrize(("visible", "index", "named"), [("4,5", 0, "4"), ("GPU-a, GPU-b", 1, "GPU-b"), (None, 3, "3")])
def test_the_reference_sees_the_gpu_of_the_job_s_first_rank(monkeypatch, visible, index, named):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    show_only(device_of(SimpleNamespace(device=SimpleNamespace(type="cuda", index=index)))["device"])
    assert os.environ == {"CUDA_VISIBLE_DEVICES": named}


@pytest.mark.basic
def test_accelerate_sees_every_gpu_until_it_starts_its_workers(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "orig_argv", ["python", "/env/bin/accelerate", "launch", "train.py"])
    show_only("2")
    assert os.environ == {}
    show_only("2", in_launcher=True)
    assert os.environ == {"CUDA_VISIBLE_DEVICES": "2"}
