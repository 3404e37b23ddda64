"""Faults that a lax judge lets through, each beside a correct run that must pass."""

import itertools

import numpy as np
import pytest
from diagnose.synthetic import Capture, diff, files_of, inspect, perturbed, random, rounded, simulate

UP = "grad/block.up.weight"


def whole(tensors, dtype="fp32", **header):
    [file] = files_of([], **header)
    for key, values in tensors.items():
        file.add(key, values, dtype)
    return Capture([file])


def gradients(*args, **options):
    return simulate(*args, **options).keep("grad/*")


# Ignoring


@pytest.mark.parametrize(("kept", "pattern"), [("grad/*", "*"), ("grad/*|param/*", "grad/*"), ("param/*", "*")])
def test_a_capture_with_nothing_left_to_check_gets_no_verdict(kept, pattern):
    capture = simulate("ddp=2").keep(kept)
    assert inspect(capture, "--ignore", "block.up.weight")[0] == 0
    code, said = inspect(capture, "--ignore", pattern)
    assert code == 3 and "--ignore leaves no gradient" in said and "there are no" not in said


def test_a_stage_that_was_ignored_is_not_said_to_be_unrecorded():
    unchecked = diff(simulate(), simulate("ddp=2"), "--ignore", "param/*", "loss").passes().unchecked
    reasons = {item["stage"]: item["reason"] for item in unchecked}
    assert reasons["state"] == reasons["loss"] == "--ignore leaves out all that it needs"


# Clipping


@pytest.fixture(scope="module")
def large():
    """A gradient, its exact norm, and the norm that eight fp32 accumulators give, as in PyTorch on a CPU."""
    values = (random("large").standard_t(4, 6_000_000) * 1e-3).astype(np.float32)
    serial = np.cumsum(values.reshape(-1, 8) ** 2, axis=0, dtype=np.float32)[-1].sum(dtype=float) ** 0.5
    return values, np.linalg.norm(values.astype(float)), serial


def test_a_large_tensors_norm_may_fall_short_as_on_a_cpu_and_no_more(large):
    values, exact, serial = large

    def judge(norm, **header):
        runs = ({"grad/embed": values, "grad_norm": logged} for logged in (exact, norm))
        return diff(*(whole(run, max_norm=1.0, **header) for run in runs))

    shortfall = 1 - serial / exact
    assert shortfall > 2e-4
    assert shortfall < judge(serial).passes().power["clip_norm"] < 4 * shortfall
    judge(exact * (1 + shortfall)).fails("wrong_clip_norm")
    judge(exact * (1 - 2 * shortfall)).fails("wrong_clip_norm")
    judge(serial, device="cuda").fails("wrong_clip_norm")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_stated_power_of_the_norm_holds(precision, sign):
    def judge(factor):
        return diff(simulate("", precision), simulate("fsdp=2", precision).scale("grad_norm", factor))

    power = judge(1).passes().power["clip_norm"]
    assert power < 2e-5
    judge(1 + sign * 1.05 * power).fails("wrong_clip_norm")


@pytest.mark.parametrize("declared", ["reference", "neither"])
def test_a_clip_that_logs_nothing_is_checked(declared):
    def judge(factor):
        reference, run = simulate("", "bf16"), simulate("fsdp=2", "bf16").drop("grad_norm").set(max_norm=None)
        if declared == "neither":
            reference.drop("grad_norm").set(max_norm=None)
        return diff(reference, run.scale("clipped/*", factor))

    assert judge(1).passes(unchecked="").power["clip_norm"] < 0.02
    judge(1.02).fails("wrong_clip_norm")
    judge(1.5).fails("wrong_clip_norm")


def test_a_clip_that_does_not_bite_and_logs_nothing_is_unchecked():
    def loose(layout):
        run = simulate(layout).keep("grad/*|clipped/*").set(max_norm=1e3)
        return run.edit("clipped/*", lambda e: e.cut(run.whole[0, f"grad/{e.name}"]))

    result = diff(loose(""), loose("fsdp=2")).passes()
    assert "clipping" not in result.checked and "clip_norm" not in result.power


def test_another_threshold_shows_without_clipped_gradients():
    def judge(reference, candidate):
        sides = (("", reference), ("ddp=2", candidate))
        return diff(*(simulate(layout).keep("grad*").set(max_norm=threshold) for layout, threshold in sides))

    judge(0.5, 0.25).fails("wrong_clip_norm", "the threshold is 0.25")
    judge(500, 250).passes()


def test_another_threshold_is_named_before_the_clipped_gradients_that_follow_from_it():
    reference, candidate = simulate(), simulate("ddp=2")
    threshold = candidate.files[0].header["max_norm"] / 2
    result = diff(reference, candidate.set(max_norm=threshold).scale("clipped/*", 0.5))
    result.fails("wrong_clip_norm", f"the threshold is {threshold:g}")


def test_a_reference_that_breaks_its_own_threshold_gives_no_verdict():
    diff(simulate().scale("clipped/*", 1.5), simulate("ddp=2")).undecided("breaks its own threshold")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("threshold", [1.0, 0.5, 0.75, 30.0])
def test_gradients_that_were_read_after_a_clip_do_not_pass_as_unclipped(precision, threshold):
    def read_late(layout, norm=threshold, logged=None):
        run = simulate(layout, precision).keep("grad*").set(max_norm=None)
        before = float(run.entries("grad_norm")[0].values)
        run.scale("grad/*", norm / (before + 1e-6))
        return run.drop("grad_norm") if logged is None else run.scale("grad_norm", logged * 100)

    diff(read_late(""), read_late("fsdp=2")).undecided("after a clip")
    diff(read_late("", threshold * 1.013), read_late("fsdp=2", threshold * 1.013)).passes()
    power = diff(read_late("", logged=1), read_late("fsdp=2", logged=1)).passes().power
    assert power["scale"] == power["clip_norm"]
    diff(read_late("", logged=1), read_late("fsdp=2", logged=2)).fails("wrong_clip_norm")


def test_a_round_norm_that_is_known_only_to_bf16_needs_a_second_step_or_leaves_the_scale_unchecked():
    def judge(*norms):
        runs = [gradients(layout, "bf16", len(norms)).set(max_norm=None, precision=None) for layout in ("", "fsdp=2")]
        for run, (step, norm) in itertools.product(runs, enumerate(norms)):
            before = np.sqrt(sum((entry.values**2).sum() for entry in run.entries("grad/*", step=step)))
            run.scale("grad/*", norm / before, step=step).edit("grad/*", dtype="bf16")
        return diff(*runs)

    assert judge(0.3).passes().unchecked[-1]["stage"] == "scale"
    assert judge(0.35).passes().unchecked[-1]["stage"] != "scale"
    judge(0.3, 0.3).undecided("after a clip")
    judge(1).undecided("after a clip")
    judge(1, 1.45).passes()


def test_gradients_read_after_a_clip_that_the_reference_shows_say_so():
    run = simulate("fsdp=2").set(max_norm=None)
    run.edit("grad/*", lambda e: e.cut(run.whole[0, f"clipped/{e.name}"])).keep("grad/*")
    diff(simulate(), run).fails("wrong_scale", "read after a clip")


def test_typed_values_may_have_a_round_norm():
    diff(*(whole({"grad/w": np.ones(100)}) for _ in "ab")).passes()


# Runs that end early, or skip steps


def test_a_run_that_stops_before_its_last_step_gives_no_verdict():
    def judge(reference_steps, **header):
        return diff(simulate(steps=reference_steps), simulate("ddp=2").set(**header))

    judge(3, last_step=0).passes()
    judge(3, last_step=2).undecided("asked to record up to step 2")
    judge(1, last_step=2).undecided("asked to record up to step 2")
    judge(3).undecided("no last_step")
    judge(1, last_step=2, ended_early=True).passes()
    judge(3, last_step=2, ended_early=True).undecided("asked to record up to step 2")
    diff(simulate().set(last_step=2), simulate("ddp=2", steps=3)).undecided("the reference was asked")
    diff(simulate().set(last_step=0), simulate("ddp=2", steps=3)).passes()


def test_a_loss_scaler_must_step_again():
    def judge(steps, *skipped):
        run = gradients("ddp=2", "fp16", steps)
        for step in skipped:
            run.poke(UP, np.nan, step=step).set(skipped=True, step=step)
        return diff(gradients("", "fp16", steps), run)

    judge(3, 1).passes()
    judge(2, 1).undecided("before it steps again")
    judge(4, 1, 2, 3).fails("non_finite", "never stepped again", step=1, tensors=UP)
    judge(7, 1, 3, 5).undecided("more than sharding explains")


def test_a_lone_skip_excuses_one_step_of_drift_and_no_more():
    def judge(error):
        run = simulate("ddp=2", "fp16", 4).keep("param/*|grad/*|updated/*")
        run.poke(UP, np.inf, step=1).set(skipped=True, step=1)
        return diff(simulate("", "fp16", 4), run.perturb("param/*", error, step=3))

    assert 'in steps 1 to 3 the stage "update" went unchecked' in " ".join(judge(1e-4).passes().notes)
    judge(1).undecided("come further apart")


# Small gradients


@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize(("precision", "size"), [("bf16", 1e-3), ("bf16", 1e-6), ("fp32", 1e-9)])
def test_a_small_gradient_is_not_written_off(precision, size, measured):
    def judge(spoil):
        truth = gradients("", "fp64").scale(UP, size) if measured else None
        run = spoil(gradients("ddp=2", precision)).scale(UP, size)
        return diff(gradients("", precision).scale(UP, size), run, truth=truth)

    judge(lambda run: run).passes()
    judge(lambda run: run.scale(UP, 0)).fails("missing_gradient", tensors=UP)
    for factor in (-1, 0.5, 2):
        judge(lambda run, f=factor: run.scale(UP, f)).fails("wrong_scale", factor=pytest.approx(factor, rel=0.02))
    unsynced = judge(lambda run: run.edit(UP, lambda e: run.local[0, e.file.data_rank, e.name]))
    unsynced.fails("missing_sync", tensors=UP)


def test_a_small_gradient_that_no_fault_fits_is_named_in_a_note_and_caught_with_a_truth():
    def judge(truth=None):
        run = gradients("ddp=2", "bf16").scale(UP, 1e-4).edit(UP, lambda e: np.roll(e.values, 5, 0))
        return diff(gradients("", "bf16").scale(UP, 1e-4), run, truth=truth)

    assert any(note.endswith(f"a run in a higher precision would tell: {UP}") for note in judge().passes().notes)
    judge(gradients("", "fp64").scale(UP, 1e-4)).fails("unexplained", tensors=UP)


# One rank of many

MANY = {f"layer{index}": (256, 32) for index in range(6)} | {"norm": (64,)}


@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize("layout", ["fsdp=64", "flat=64"])
def test_each_ranks_part_is_judged_and_only_it_is_blamed(layout, measured, monkeypatch):
    monkeypatch.setattr("diagnose.synthetic.ROWS", 64)
    reference, truth = gradients("", "bf16", shapes=MANY), gradients("", "fp64", shapes=MANY) if measured else None

    def judge(spoil):
        return diff(reference, spoil(gradients(layout, "bf16", shapes=MANY)), truth=truth)

    def with_error(size):
        return lambda run: run.edit("grad/*", lambda e: perturbed(e.values, size, e.key), ranks=[9])

    power = judge(lambda run: run).passes().power["rank"]
    assert power < 0.4
    judge(with_error(1.05 * power)).fails("unexplained", rank=9)
    for factor in (0.5, 1.5, 1.15):
        result = judge(lambda run, f=factor: run.scale("grad/*", f, ranks=[5]))
        result.fails("wrong_scale", "on rank 5,", rank=5, factor=pytest.approx(factor, rel=0.02))


def test_one_rank_of_many_that_moves_wrongly(monkeypatch):
    monkeypatch.setattr("diagnose.synthetic.ROWS", 64)

    def judge(factor):
        run = simulate("fsdp=64", "bf16", shapes=MANY).keep("param/*|grad/*|updated/*")

        def moved(entry):
            before = entry.cut(run.whole[0, f"param/{entry.name}"])
            return before + factor * (entry.values - before)

        return diff(simulate("", "bf16", shapes=MANY), run.edit("updated/*", moved, ranks=[5]))

    judge(1).passes()
    judge(0).fails("not_updated", rank=5)
    judge(1.7).fails("wrong_update", rank=5)


# What may widen a bound


def test_the_candidate_is_no_measure_of_noise():
    def faulty(seed):
        return gradients("ddp=2", "bf16", seed=seed).perturb(UP, 0.8)

    reference = gradients("", "bf16")
    diff(reference, faulty(0), repeat=faulty(0)).refused("--repeat", "the candidate's")
    diff(reference, faulty(0), repeat=faulty(1)).fails("unexplained", tensors=UP)
    diff(reference, gradients("", "bf16"), repeat=gradients("", "bf16")).passes()


@pytest.mark.parametrize("measured", [False, True])
def test_a_candidates_error_does_not_widen_its_bounds(measured):
    def judge(noise, factor=1):
        run = gradients("fsdp=2", "bf16").perturb("grad/*", noise).scale("grad/*", factor)
        return diff(gradients("", "bf16"), run, truth=gradients("", "fp64") if measured else None)

    quiet, noisy = judge(0).passes(), judge(0.03)
    assert [tensor["bound"] for tensor in quiet.tensors] == [tensor["bound"] for tensor in noisy.tensors]
    assert judge(0.05 if measured else 0.08, 1.011).code != 0


@pytest.mark.parametrize("declared", [{}, {"floor": "fp32"}])
def test_tf32_widens_nothing_in_fp64(declared):
    def run(layout):
        return gradients(layout, "fp64").set(precision={"compute": "fp64", "tf32": True, **declared})

    diff(run(""), run("ddp=2")).passes()
    diff(run(""), run("ddp=2").perturb(UP, 1e-3)).fails("unexplained", tensors=UP)


def test_a_far_truth_hides_nothing():
    def judge(run, far="grad/*"):
        return diff(gradients("", "bf16", 2), run, truth=gradients("", "fp64", 2).perturb(far, 0.3))

    assert "differs from both runs" in " ".join(judge(gradients("ddp=2", "bf16", 2)).passes().notes)
    judge(gradients("ddp=2", "bf16", 2).perturb(UP, 0.25, step=0)).fails("unexplained", tensors=UP)
    judge(gradients("ddp=2", "bf16", 2).scale(UP, 1.5), far=UP).fails("wrong_scale", tensors=UP)
    stale = gradients("ddp=2", "bf16", 2)
    stale.edit(UP, lambda e: e.values + stale.whole[0, UP], step=1)
    judge(stale, far=UP).fails("stale_gradient", step=1)


def test_a_difference_within_a_far_truths_distance_is_in_doubt_only_once_the_weights_have_drifted():
    def run(layout, precision):
        return simulate(layout, precision, 2).keep("grad/*|param/*")

    def judge(error, factor=1, step=1):
        job = run("ddp=2", "bf16").perturb(UP, error, step=step).scale(UP, factor, step=step)
        return diff(run("", "bf16"), job, truth=run("", "fp64").perturb("grad/*", 0.45))

    judge(0.35).undecided("the weights have drifted apart")
    judge(0.35, step=0).fails("unexplained", tensors=UP)
    judge(0.7).fails("unexplained", tensors=UP)
    judge(0, factor=1.35).fails("wrong_scale", tensors=UP)


def test_a_factor_that_the_truth_shows_in_the_reference_too_gives_no_verdict():
    run, truth = gradients("ddp=2", "bf16").scale(UP, 0.017), gradients("", "fp64").scale(UP, 0.03)
    diff(gradients("", "bf16").scale(UP, 0.01), run, truth=truth).undecided(
        "times the reference's, which rounding can do"
    )


def test_a_check_that_is_too_blunt_gives_no_verdict():
    def noisy(layout, size):
        return gradients(layout, "bf16").edit("grad/*", lambda e: rounded(perturbed(e.values, size, layout), "fp32"))

    truth = gradients("", "fp64")
    assert diff(noisy("", 0.07), noisy("ddp=2", 0.07), truth=truth).passes().power["overall"] < 0.5
    diff(noisy("", 0.15), noisy("ddp=2", 0.15), truth=truth).undecided("so wide")
    diff(noisy("", 0.15), noisy("ddp=2", 0.15), "--bound", "grad/*=0.9").passes()


def test_a_copied_argument_leaves_the_scale_unchecked():
    result = diff(simulate().set(copied=["argument"]), simulate("ddp=2")).passes(unchecked="scale")
    assert float(result.power["scale"]) == np.inf


# Updates


def test_a_learning_rate_of_zero_checks_no_update_but_the_optimizers_parameters():
    def still(layout, *parameters, **more):
        run = simulate(layout).set(optimizers=[{"name": "AdamW", "parameters": parameters, **more}])
        return run.edit("updated/*", lambda e: e.cut(run.whole[0, f"param/{e.name}"]))

    assert "update" not in diff(still("", "*"), still("fsdp=2", "*")).passes(unchecked="update").power
    diff(still("", "*"), still("fsdp=2", "head.weight", "block.*")).fails("not_updated", tensors="updated/embed.weight")
    diff(still("", "*"), still("fsdp=2", "head.weight", others=5)).passes(unchecked="update")


@pytest.mark.parametrize("sgd", [True, False])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_stated_power_of_the_update_holds(precision, sgd):
    def judge(factor):
        run = simulate("fsdp=2", precision, sgd=sgd)
        before = {name: values for (_, name), values in run.whole.items()}
        run.edit("updated/*", lambda e: e.values + (factor - 1) * (e.values - e.cut(before[f"param/{e.name}"])))
        return diff(simulate("", precision, sgd=sgd), run)

    power = judge(1).passes().power["update"]
    assert power < 0.5
    for sign in (1, -1):
        judge(1 + sign * 1.05 * power).fails("wrong_update")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_noisier_gradients_buy_no_wider_bound_for_the_update(precision):
    def power(share):
        run = simulate("ddp=2", precision).keep("param/*|grad/*|updated/*")
        error = share * {"fp16": 0.031, "bf16": 0.125}[precision]
        return diff(simulate("", precision), run.perturb("grad/*", error)).passes().power["update"]

    assert power(0.8) < 1.1 * power(0.3) < 0.8


def test_moves_that_the_weights_rounding_hides_are_unchecked():
    def narrow(layout):
        run = simulate(layout, "bf16").keep("param/*|grad/*|updated/*")
        return run.edit("param/*|updated/*", dtype="bf16").set(precision={"compute": "bf16", "master": "bf16"})

    assert "lost in the rounding" in diff(narrow(""), narrow("fsdp=2")).passes().unchecked[-1]["reason"]


# What the recorder and `inspect` have to say


def test_the_recorders_warnings_are_notes():
    run = simulate("ddp=2").set(ranks=[1], warnings=["dropout is on"], left_out={"activation/x": "it runs twice"})
    notes = diff(simulate(), run).passes().notes
    assert notes == ["in the candidate, dropout is on", "the candidate's capture left out activation/x: it runs twice"]
    reference = simulate().set(warnings=["dropout is on", "a seed"], left_out={"activation/x": "it runs twice"})
    assert diff(reference, run).passes().notes == [*notes, "in the reference, a seed"]
    diff(simulate(), simulate("ddp=2").set(warnings=3, left_out=[1], device={}, last_step="soon")).passes()


def test_what_inspect_finds_is_in_the_verdict():
    apart = simulate("ddp=2", "bf16").perturb("updated/head*", 1e-5, ranks=[1])
    assert inspect(apart)[0] == 1
    diff(simulate("", "bf16"), apart).fails("wrong_update", "differently along axis ddp", stage="update")
    diff(simulate("", "bf16"), apart, "--ignore", "updated/head*").passes()
    diff(simulate().keep("grad/*"), simulate("ddp=2").poke("updated/head*", np.nan)).fails("non_finite")
    notes = diff(simulate().keep("grad/*"), simulate("ddp=2").scale("buffer/*", 2, ranks=[1])).passes().notes
    assert any("inspect finds in the candidate" in note and "buffer/frequencies" in note for note in notes)


def test_steps_and_keys_that_one_run_has_alone_are_inspected():
    def longer():
        return simulate("ddp=2", steps=3)

    diff(simulate(), longer()).passes()
    diff(simulate(), longer().poke(UP, np.nan, step=2)).fails("non_finite", step=2)
    diff(simulate(), longer().set(aborted="out of memory", step=2)).undecided("out of memory")
    assert "in step 1: the logged norm" in " ".join(diff(simulate(), longer().scale("grad_norm", 2, step=1)).notes)
    reference = simulate("ddp=2").scale("grad_norm", 2).scale("updated/head*", 1.001, ranks=[1])
    notes = " ".join(diff(reference, gradients()).passes().notes)
    assert "the reference's logged norm does not follow" in notes and "inspect finds in the reference" in notes
