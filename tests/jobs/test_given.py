"""What the reference is given is audited, and the recording goes on until a fault could have shown."""

import pytest
from checking import SCRIPTS, Checked, torchrun


def check(folder, habits, *flags):
    return Checked(folder, torchrun(f"given.py {habits}"), *flags)


def line_with(text):
    lines = (SCRIPTS / "given.py").read_text().splitlines()
    return f"given.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"


def test_other_draws_a_stretched_schedule_and_a_sharded_average_are_no_faults(tmp_path):
    checked = check(tmp_path, "fsdp stream warm_up").passes("gradients update").fits_six_lines()
    assert checked.run["warnings"] == [] and checked.run["power"]["update"] < 1e-2


def test_each_pin_is_audited(tmp_path):
    habits = "copied_shards wrong_fan_in empty_buffer split_twice same_seed unstretched gathered_average"
    checked = check(tmp_path, f"fsdp stream warm_up {habits}").is_repeated_by_the_kept_captures()
    found = [(each["cause"], each["tensors"], each.get("source", "")) for each in checked.run["findings"]]
    assert checked.code == 1 and sorted(found) == [
        ("data_mismatch", [], line_with("for clean in")),
        ("initial_state", ["param/enter.weight"], ""),
        ("initial_state", ["param/leave.weight", "buffer/gain"], ""),
        ("shared_randomness", [], line_with("noise = ")),
        ("stale_copy", [], ""),
        ("wrong_schedule", [], line_with("# for each process")),
    ]


def test_shared_timesteps_are_found_and_an_audit_can_be_ignored(tmp_path):
    checked = check(tmp_path, "same_seed no_noise average_on_one_rank wrong_fan_in", "--ignore", "audit/weights")
    assert checked.fails("shared_randomness")["source"] == line_with("time = ")
    assert [each["cause"] for each in checked.run["findings"][1:]] == ["stale_copy"]
    assert "on rank 1" in checked.run["findings"][1]["message"]


@pytest.mark.parametrize(
    ("habits", "warnings"),
    [
        ("own_shuffles undivided scaled_rate", ["shuffles the whole data set", "no division", "learning rate"]),
        ("short_epochs same_seed no_noise no_time dropout", ["same order in each epoch", "dropout masks"]),
    ],
)
def test_what_may_be_intended_is_a_warning(tmp_path, habits, warnings):
    said = check(tmp_path, habits).passes("gradients").run["warnings"]
    assert len(said) == len(warnings) and all(any(text in each for each in said) for text in warnings)


@pytest.mark.parametrize("is_stale", [False, True])
def test_an_average_may_be_a_dictionary_and_a_model_may_have_no_forward(tmp_path, is_stale):
    checked = check(tmp_path, "by_hand no_forward no_loader average_in_a_dict" + " average_on_one_rank" * is_stale)
    if is_stale:
        assert "on rank 1" in checked.fails("stale_copy")["message"] and len(checked.run["findings"]) == 1
    else:
        assert checked.passes("data forward loss backward gradients update").run["bounds"] == "same_bits"


def test_it_records_until_every_gradient_has_been_other_than_zero(tmp_path):
    finding = check(tmp_path, "by_hand quiet warm_up unsynced").fails("missing_sync")
    assert (finding["tensors"], finding["step"]) == (["grad/enter.weight"], 2)


def test_no_rank_is_held_up_while_another_waits_for_it(tmp_path):
    check(tmp_path, "first_rank_evaluates", "--timeout", "120").passes("gradients")


def test_gradients_that_stay_zero_are_named(tmp_path):
    assert check(tmp_path, "dead", "--no-reference").has_no_verdict("enter.weight").run["reason_code"] == (
        "gradients_stay_zero"
    )


def test_a_wait_that_comes_too_late_is_found_from_the_calls(tmp_path):
    assert check(tmp_path, "by_hand late_wait").fails("missing_wait")["source"] == line_with("async_op=True")


def test_a_clip_that_has_not_clipped_is_unchecked(tmp_path):
    run = check(tmp_path, "by_hand idle_clip").passes("gradients").run
    assert line_with("idle_clip") in {each["stage"]: each["reason"] for each in run["unchecked"]}["clipping"]


@pytest.mark.parametrize(
    ("habits", "flag", "cause", "line"),
    [
        ("bypass", "--sketch", "missing_sync", "loss = (call("),
        ("early_clip", "--no-reference", "wrong_accumulation", "# the early clip"),
        ("still_row", "--sketch", "wrong_update", "# by hand"),
    ],
)
def test_the_guilty_line_is_given(tmp_path, habits, flag, cause, line):
    assert check(tmp_path, habits, flag).fails(cause)["source"] == line_with(line)
