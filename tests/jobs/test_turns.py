"""Optimizers that do not all take every step, and buffers that are each rank's own."""

import pytest
from checking import SCRIPTS, Checked, torchrun


def check(folder, *flags, bug=""):
    return Checked(folder, torchrun("turns.py"), *flags, BUG=bug, PYTHONPATH=str(SCRIPTS))


def test_it_records_until_each_optimizer_has_stepped(tmp_path):
    notes = check(tmp_path).passes("gradients update").notes
    assert "steps 0 to 3" in notes and "counts each rank's own tokens" in notes and "updated_buffer/cache" in notes
    finding = check(tmp_path, bug="head_halved").fails("wrong_scale")
    assert finding["step"] == 2 and finding["source"].startswith("turns.py:")


@pytest.mark.basic
def test_an_optimizer_that_took_no_step_allows_no_pass(tmp_path):
    check(tmp_path, "--steps", "2", bug="head_halved").has_no_verdict("did not step in steps 0 to 1")


def test_what_a_waiting_optimizer_accumulates_is_no_imbalance(tmp_path):
    assert "a step that its optimizer did not take" in check(tmp_path, "--no-reference").passes("balance").notes


def test_one_ranks_rate_is_given_beside_the_references(tmp_path):
    assert "is 0.2, and 0.1 in the reference" in check(tmp_path, bug="rate_by_rank").fails("wrong_update")["message"]


def test_a_factor_that_the_gradients_get_later_is_no_fault_of_the_loss(tmp_path):
    checked = check(tmp_path, bug="summed_again")
    assert [finding["cause"] for finding in checked.run["findings"]] == ["double_reduction"], checked
    assert "raise the learning rate" not in str(checked.run["unchecked"])
