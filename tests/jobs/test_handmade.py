"""Parallelism that is written by hand is worked out, or gets no verdict. A correct job is never accused."""

import pytest
from checking import SCRIPTS, Checked, torchrun


def check(folder, habits, *flags):
    return Checked(folder, torchrun(f"handmade.py {habits}"), *flags)


@pytest.mark.basic
@pytest.mark.parametrize(
    ("habits", "layout"),
    [("tensor wrapper", "tp=2"), ("pipeline", "pp=2"), ("cut_rows", "tp=2"), ("shared_optimizer average", "dp=2")],
)
def test_a_correct_job_passes(tmp_path, habits, layout):
    checked = check(tmp_path, habits).passes("balance gradients update").is_repeated_by_the_kept_captures()
    assert checked.run["layout"] == layout
    assert habits == "cut_rows" or {"forward", "loss"} <= set(checked.run["checked"])


@pytest.mark.basic
@pytest.mark.parametrize(
    ("habits", "cause"),
    [
        ("tensor no_input_sum", "missing_sync"),
        ("pipeline half_gradient", "wrong_scale"),
    ],
)
def test_a_fault_is_named(tmp_path, habits, cause):
    check(tmp_path, habits).fails(cause)


def test_a_reduction_over_the_wrong_group_is_given_its_line(tmp_path):
    finding = Checked(tmp_path, torchrun("handmade.py wrong_group", 4), "--no-reference").fails("missing_sync")
    line = (SCRIPTS / "handmade.py").read_text().splitlines()[int(finding["source"].partition(":")[2]) - 1]
    assert "group=GROUP" in line


def test_a_wrong_reduction_inside_the_optimizer_is_said_to_be_there(tmp_path):
    assert (
        "once they are averaged over dp" in check(tmp_path, "shared_optimizer summed").fails("wrong_update")["message"]
    )


@pytest.mark.parametrize("habits", ["bias bias_on_each_rank", "bias small bias_on_each_rank", "forward_error"])
def test_a_small_error_in_a_sum_is_found_in_bf16(tmp_path, habits):
    finding = check(tmp_path, f"tensor bf16 {habits}").is_repeated_by_the_kept_captures().fails("forward_divergence")
    assert finding["module"] == "layers.1.total"


def test_a_module_may_return_another_sum_than_one_process_if_its_caller_makes_up_for_it(tmp_path):
    checked = check(tmp_path, "tensor bf16 bias other_convention").passes("forward backward gradients")
    assert "were enlarged" in checked.notes and 0 < checked.run["power"]["forward"] < 0.25


def test_a_fused_weight_whose_sections_nothing_shows_gets_no_verdict(tmp_path):
    check(tmp_path, "tensor own_draws").has_no_verdict("cut in sections")


@pytest.mark.parametrize("habits", ["tensor", "pipeline"])
def test_without_a_reference_there_is_no_verdict(tmp_path, habits):
    checked = check(tmp_path, habits, "--no-reference")
    assert (checked.code, checked.run["reason_code"]) == (3, "unknown_axis_role"), checked


def test_fused_gradients_are_balanced_and_one_may_be_dropped(tmp_path):
    run = check(tmp_path, "fused dropped", "--no-reference").passes("balance").run
    assert "balance/layers.1.down" in {tensor["key"] for tensor in run["tensors"]}
    assert run["power"]["weakest"] < 1e-4 and "layers.0.weight" in run["warnings"][0]


@pytest.mark.parametrize("habits", ["fused fused_unsynced", "dropped_on_one_rank"])
def test_neither_hides_a_fault(tmp_path, habits):
    assert check(tmp_path, habits, "--no-reference").code == 1
