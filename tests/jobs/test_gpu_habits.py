"""What jobs do on GPUs, as far as a CPU can show it."""

import pytest
from checking import Checked, torchrun
from gradparity.capture.files import read_header


@pytest.mark.basic
@pytest.mark.parametrize("what", ["tuning", "graphed_callable"])
def test_a_correct_job_passes(tmp_path, what):
    checked = Checked(tmp_path, torchrun(f"on_a_gpu.py {what}")).passes("forward gradients")
    assert "joined" not in checked.notes and "starts again" not in checked.said


@pytest.mark.basic
def test_a_thread_that_copies_tensors_all_the_time_survives(tmp_path):
    Checked(tmp_path, torchrun("on_a_gpu.py pinning"), "--no-reference", "--steps", "30").passes("balance")


def test_a_collective_on_a_device_thread_has_the_line_of_the_backward_pass(tmp_path):
    Checked(tmp_path, torchrun("on_a_gpu.py device_thread"), "--no-reference").passes("balance")
    header, *_ = read_header(tmp_path / "gradparity-check/candidate/step0.rank0.safetensors")
    (call,) = (call for call in header["collectives"] if call.get("elements") == 7)
    assert "on_a_gpu.py:" in call["at"]


def test_a_graph_of_the_job_s_own_gets_no_verdict_and_the_remedy(tmp_path):
    Checked(tmp_path, torchrun("on_a_gpu.py own_graph")).has_no_verdict("without torch.cuda.graph")


def test_one_gpu_shows_each_rank_the_first_card_and_a_node_of_its_own(tmp_path):
    Checked(tmp_path, torchrun("on_a_gpu.py one_card"), "--one-gpu", CUDA_VISIBLE_DEVICES="5,6").passes("gradients")


def test_masks_that_follow_a_layout_or_a_closure_are_the_jobs_and_logits_may_be_overwritten(tmp_path):
    checked = Checked(tmp_path, torchrun("gpu_kernels.py strided_dropout mask_function overwritten_logits"))
    notes = checked.passes("forward loss gradients").notes
    assert "step 2 took the ranks' rows as one batch" in notes and "overwrites the logits" in notes


def test_sums_in_place_packed_weights_and_a_rounded_mean_pass_in_bf16(tmp_path):
    checked = Checked(tmp_path, torchrun("gpu_kernels.py adds_in_place packed_weights nccl_mean bf16", 3))
    assert "left out param/packed" in checked.passes("loss balance gradients").notes


def test_a_sum_in_place_hides_no_change_between_the_microbatches(tmp_path):
    checked = Checked(tmp_path, torchrun("gpu_kernels.py adds_in_place loses_a_microbatch"), "--no-reference")
    assert checked.fails("wrong_accumulation")["tensors"] == ["grad/mix.weight"]


def test_dropout_inside_cudnn_gets_no_verdict_and_the_remedy(tmp_path):
    Checked(tmp_path, torchrun("gpu_kernels.py rnn")).has_no_verdict("torch.backends.cudnn.enabled")
