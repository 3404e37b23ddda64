"""What jobs do on GPUs, as far as a CPU can show it."""

import pytest
from checking import Checked, torchrun


@pytest.mark.parametrize("what", ["tuning", "graphed_callable"])
def test_a_correct_job_passes(tmp_path, what):
    checked = Checked(tmp_path, torchrun(f"on_a_gpu.py {what}")).passes("forward gradients")
    assert "joined" not in checked.notes and "starts again" not in checked.said


def test_a_thread_that_copies_tensors_all_the_time_survives(tmp_path):
    Checked(tmp_path, torchrun("on_a_gpu.py pinning"), "--no-reference", "--steps", "30").passes("balance")


def test_a_graph_of_the_job_s_own_gets_no_verdict_and_the_remedy(tmp_path):
    Checked(tmp_path, torchrun("on_a_gpu.py own_graph")).has_no_verdict("without torch.cuda.graph")


def test_one_gpu_shows_each_rank_the_first_card_and_a_node_of_its_own(tmp_path):
    Checked(tmp_path, torchrun("on_a_gpu.py one_card"), "--one-gpu", CUDA_VISIBLE_DEVICES="5,6").passes("gradients")
