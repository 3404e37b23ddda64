"""What the recorder meets only where each rank has a GPU, as far as one process on a CPU can show it."""

import io
from datetime import timedelta

import gradparity
import pytest
import torch
import torch.distributed as dist
from gradparity.model import peers
from gradparity.model.mesh import Mesh
from gradparity.pins.loaders import unpack
from gradparity.pins.tensor_files import TensorsOut
from torch import nn


def test_samples_from_another_ranks_device_come_to_this_ones(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cpu:3")
    torch.save([torch.arange(3)], packed := io.BytesIO())
    assert unpack(packed.getvalue())[0].tolist() == [0, 1, 2]


def test_nccl_waits_for_the_rank_that_writes_the_weights(tmp_path, monkeypatch):
    allowed = []
    monkeypatch.setattr(peers, "is_alone", lambda: False)
    monkeypatch.setattr(dist.distributed_c10d, "_add_ephemeral_timeout_for_all_pgs", allowed.append)
    TensorsOut(tmp_path, 0, Mesh()).publish()
    assert allowed[0] > timedelta(minutes=30)


@pytest.mark.parametrize("sketch", [False, True])
@pytest.mark.parametrize("is_used", [False, True])
def test_nans_in_a_frozen_weight_are_a_fault_once_they_reach_a_gradient(tmp_path, sketch, is_used):
    model = nn.Linear(2, 1)
    model.packed = nn.Parameter(torch.arange(-1024, 1024, dtype=torch.int16).view(torch.bfloat16), False)
    with gradparity.record(tmp_path, model, sketch=sketch):
        (model(torch.ones(1, 2)) * (model.packed.sum() if is_used else 1)).sum().backward()
    findings = gradparity.inspect(tmp_path).runs[0].findings
    assert [(each.cause, each.tensors) for each in findings] == [("non_finite", ["param/packed"])] * is_used
