"""What the reference is given is audited, and the recording goes on until a fault could have shown."""

import pytest
from checking import SCRIPTS, Checked, torchrun


def check(folder, habits, *flags):
    return Checked(folder, torchrun(f"given.py {habits}"), *flags)


def line_with(text):
    lines = (SCRIPTS / "given.py").read_text().splitlines()
    return f"given.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"


@pytest.mark.basic
def test_other_draws_a_stretched_schedule_and_a_sharded_average_are_no_faults(tmp_path):
    checked = check(tmp_path, "fsdp stream warm_up").passes("gradients update").fits_six_lines()
    assert checked.run["warnings"] == [] and checked.run["power"]["update"] < 1e-2


@pytest.mark.basic
def test_each_pin_is_audited(tmp_path):
    habits = "copied_shards wrong_fan_in empty_buffer split_twice same_seed unstretched gathered_average"
    checked = check(tmp_path, f"fsdp stream warm_up {habits}").is_repeated_by_the_kept_captures()
    found = [(each["cause"], each["tensors"], each.get("source", "")) for each in checked.run["findings"]]
    assert checked.code == 1 and sorted(found) == [
        ("data_mismatch", [], line_with("for step, clean in")),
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
        ("no_ticks", ["steps its scheduler in every step, and the job in none"]),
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


@pytest.mark.parametrize("use", ["cast_first", "clone_first", ""])
def test_a_wait_that_comes_too_late_is_found_from_the_calls(tmp_path, use):
    assert check(tmp_path, f"by_hand late_wait {use}").fails("missing_wait")["source"] == line_with("async_op=True")


@pytest.mark.parametrize("norm", ["of_a_copy", "of_products", "of_squares"])
def test_a_clip_that_has_not_clipped_is_unchecked(tmp_path, norm):
    run = check(tmp_path, f"by_hand idle_clip {norm}").passes("gradients").run
    assert line_with(f"# {norm}") in {each["stage"]: each["reason"] for each in run["unchecked"]}["clipping"]


@pytest.mark.parametrize(("habit", "text"), [("first_rank_ticks", "never on rank 1"), ("slow_decay", "began equal")])
def test_a_schedule_that_one_rank_keeps_fails_before_an_update_shows_it(tmp_path, habit, text):
    assert text in check(tmp_path, f"fsdp {habit}").fails("wrong_schedule")["message"]


def test_one_rank_may_keep_the_schedule_and_send_its_rate(tmp_path):
    check(tmp_path, "warm_up first_rank_ticks sends_rate").passes("update")


@pytest.mark.parametrize("verb", ["check", "watch"])
def test_backward_is_seen_though_it_was_looked_up_before_the_model_was_found(tmp_path, verb):
    checked = Checked(tmp_path, torchrun("given.py imported_backward"), verb=verb).passes("balance").fits_six_lines()
    assert "unchecked:" not in checked.notes and not checked.run["power"].get("clip_norm")


@pytest.mark.basic
@pytest.mark.parametrize(
    ("habits", "flag", "cause", "line"),
    [
        ("bypass", "--sketch", "missing_sync", "loss = (call("),
        ("early_clip", "--no-reference", "wrong_accumulation", "# the early clip"),
        ("by_hand clip_first", "--sketch", "missing_sync", "# before the sync"),
        ("still_row", "--sketch", "wrong_update", "# by hand"),
    ],
)
def test_the_guilty_line_is_given(tmp_path, habits, flag, cause, line):
    assert check(tmp_path, habits, flag).fails(cause)["source"] == line_with(line)


def test_one_process_is_said_to_be_its_own_reference(tmp_path):
    (warning,) = Checked(tmp_path, torchrun("given.py", 1)).passes("gradients").run["warnings"]
    assert "compared with itself" in warning
