"""The reference takes the job's microbatches one by one, wherever their data came from."""

import pytest
from checking import Checked, torchrun

ALL = "data forward loss backward balance gradients update"
UNJOINED = "no step took the ranks' rows as one batch"


def check(folder, habits, *flags, ranks=2):
    return Checked(folder, torchrun(f"any_data.py {habits}", ranks), *flags)


def is_sharp(checked):
    power = checked.passes(ALL).run["power"]
    assert max(power["weakest"], power["update"]) < 1e-3, checked
    return checked


@pytest.mark.basic
@pytest.mark.parametrize(
    ("habits", "flags", "ranks"),
    [
        ("fsdp dropout masked cut", ["--sketch"], 3),
        ("autocast own_wrapper stream looks_first", [], 2),
        ("views", [], 2),
        ("autocast shared_out masked cut", [], 2),
        ("autocast shared_out", [], 2),
        ("autocast named_size", [], 2),
    ],
)
def test_a_pass_is_sharp_and_takes_one_joined_batch_too(tmp_path, habits, flags, ranks):
    checked = is_sharp(check(tmp_path, habits, *flags, ranks=ranks)).is_repeated_by_the_kept_captures()
    assert checked.run["bounds"] == "same_bits" and "step 2 took the ranks' rows as one batch" in checked.notes


@pytest.mark.parametrize(
    ("habits", "why"),
    [
        ("scattered masked two_terms", "a different batch"),
        ("mapped masked weights autocast", "a different batch"),
        ("mapped masked cut autocast", "a different batch"),
        ("mixup", "NumPy's generator"),
        ("generated", "NumPy's generator"),
        ("packed hidden_draws dropout", "random numbers of its own"),
        ("float8", "quantises"),
        ("fills_the_device inside masked", "does not fit in memory"),
        ("constant", "divided by a constant"),
        ("python_rows by_longest", "a different batch"),
    ],
)
def test_it_goes_on_without_a_batch_that_cannot_be_joined(tmp_path, habits, why):
    notes = is_sharp(check(tmp_path, habits)).notes
    assert UNJOINED in notes and why in notes


@pytest.mark.parametrize("seed", ["3", "21"])
def test_a_count_that_equals_a_size_or_the_jobs_count_by_chance_is_still_a_count(tmp_path, seed):
    is_sharp(Checked(tmp_path, torchrun("any_data.py mapped masked cut autocast"), SEED=seed))


@pytest.mark.basic
def test_a_backward_pass_that_is_one_percent_off_is_named_at_its_block(tmp_path):
    finding = check(tmp_path, "fsdp strong_backward", "--sketch").fails("backward_divergence")
    assert finding["module"] == "blocks.1"


def test_a_thousandth_shows_in_bf16(tmp_path):
    assert check(tmp_path, "autocast slightly_off").fails("wrong_scale")["factor"] == pytest.approx(1.001, abs=1e-5)


@pytest.mark.parametrize(
    ("habits", "factor"),
    [("mixup times_ranks", 2), ("sum python_rows times_ranks", 2), ("mapped inside masked divided_twice", 0.5)],
)
def test_a_common_factor_is_named_with_what_it_equals(tmp_path, habits, factor):
    finding = check(tmp_path, habits).fails("wrong_scale")
    assert finding["factor"] == factor and "the number of ranks" in " ".join(finding["notes"])


@pytest.mark.basic
@pytest.mark.parametrize(
    ("habits", "cause"),
    [
        ("mapped cut masked mean_of_means", "loss_weighting"),
        ("policy normalised_by_rank", "loss_computation"),
        ("weights masked mean_of_means", "loss_weighting"),
        ("weights weights_times_ranks", "wrong_scale"),
        ("autocast root", "loss_computation"),
        ("centred_inputs", "data_mismatch"),
        ("centred", "forward_divergence"),
        ("contrastive gather_without_gradient dropout", "loss_computation"),
    ],
)
def test_what_depends_on_the_split_is_found(tmp_path, habits, cause):
    check(tmp_path, habits).fails(cause)


@pytest.mark.parametrize(("habits", "is_blunt"), [("autocast", False), ("autocast narrow_mean", True)])
def test_a_pass_says_if_the_joined_step_sees_less_than_the_others(tmp_path, habits, is_blunt):
    checked = is_sharp(check(tmp_path, habits)).fits_six_lines()
    (loss,) = (tensor for tensor in checked.run["tensors"] if (tensor["step"], tensor["key"]) == (2, "loss"))
    assert ("comes from splitting the batch" in checked.notes, loss["bound"] > 1e-4) == (is_blunt, is_blunt)


def test_an_optimizer_setting_that_only_the_job_has_is_a_warning(tmp_path):
    (warning,) = check(tmp_path, "other_betas").passes("gradients").run["warnings"]
    assert "betas=(0.9, 0.95) in step 0, and one process's has (0.9, 0.999)" in warning


def test_a_job_whose_rate_stays_zero_fails(tmp_path):
    assert "stays 0" in check(tmp_path, "no_rate").fails("wrong_schedule")["message"]


@pytest.mark.basic
def test_teachers_that_differ_between_the_ranks_allow_no_pass(tmp_path):
    check(tmp_path, "mapped views own_teachers").has_no_verdict("the ranks' copies of Model differ in step 0")


def test_a_loss_that_cancels_passes_in_the_joined_step_too(tmp_path):
    checked = check(tmp_path, "policy").passes("gradients")
    assert UNJOINED not in checked.notes and checked.run["power"]["weakest"] < 1e-3


def test_a_dummy_pass_on_one_rank_changes_nothing(tmp_path):
    assert "it recorded steps 1 to 3" in is_sharp(check(tmp_path, "dummy_pass")).notes


def test_a_rank_that_runs_out_of_data_ends_the_comparison(tmp_path):
    assert "a rank ran out of data after step 0" in is_sharp(check(tmp_path, "join", "--timeout", "120")).notes


def test_gradients_that_are_all_zero_are_said_to_be(tmp_path):
    check(tmp_path, "zero").has_no_verdict("every gradient is exactly zero")


def test_a_divisor_that_may_be_a_constant_allows_no_pass_without_a_joined_batch(tmp_path):
    check(tmp_path, "mapped by_budget").has_no_verdict("divided by 100, which may be a constant")


@pytest.mark.basic
@pytest.mark.parametrize("habits", ["", "by_positions recomputed"])
def test_tensor_parallelism_goes_on_from_the_jobs_sums_and_measures_the_rest(tmp_path, habits):
    run = check(tmp_path, f"tensor_parallel {habits}").passes("gradients update").run
    assert run["bounds"] == "measured" and run["power"]["overall"] < 0.04
    assert {tensor["error"] for tensor in run["tensors"] if tensor["key"].startswith("activation/")} == {0}


@pytest.mark.basic
@pytest.mark.parametrize("fault", ["bias_on_each_rank", "strong_backward"])
def test_the_jobs_sums_hide_no_fault(tmp_path, fault):
    assert check(tmp_path, f"tensor_parallel {fault}").run["verdict"] == "fail"


def test_replicas_that_draw_their_own_masks_are_named_at_the_draw(tmp_path):
    finding = check(tmp_path, "tensor_parallel dropout seed_by_rank").fails("forward_divergence")
    assert "draws other random numbers on each rank of axis tp" in finding["notes"][0]


def test_large_activations_are_sketched(tmp_path):
    checked = Checked(tmp_path, torchrun("images.py"), "--steps", "1").passes(ALL)
    size = sum(path.stat().st_size for path in (tmp_path / "gradparity-check").rglob("*.safetensors"))
    assert "as sketches" in checked.notes and size < 1 << 24
