"""Where bounds come from, how a user changes them, and whether a pass tells the truth about its power."""

import json
import os
import shlex

import numpy as np
import pytest
from diagnose.synthetic import SHAPES, diff, perturbed, simulate

UP = "grad/block.up.weight"


def gradients(*args, **options):
    return simulate(*args, **options).keep("grad/*")


@pytest.mark.parametrize(
    ("precision", "finer"), [("fp32", "fp64"), ("bf16", "fp64"), ("bf16", "fp32"), ("fp16", "fp32")]
)
def test_a_truth_measures_the_bounds(precision, finer):
    sides = simulate("", precision, 2), simulate("fsdp=2", precision, 2)
    assumed, measured = diff(*sides).passes(), diff(*sides, truth=simulate("", finer, 2)).passes()
    assert (assumed.bounds, measured.bounds) == ("dtype", "measured")
    assert 2 * measured.tensor(UP)["error"] < measured.tensor(UP)["bound"] < assumed.tensor(UP)["bound"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_truth_that_is_no_finer_widens_nothing(precision):
    truth = gradients("", precision).perturb(UP, 0.02)
    assert "does not measure" in diff(gradients(), gradients("ddp=2"), truth=truth).passes().notes[0]
    diff(gradients(), gradients("ddp=2").perturb(UP, 0.02), truth=truth).fails("unexplained", tensors=UP)


@pytest.mark.parametrize("flag", ["truth", "repeat"])
def test_a_companion_of_another_run_gives_no_verdict(flag):
    def judge(companion, precision="fp32", make=simulate):
        return diff(make("", precision), make("ddp=2", precision), **{flag: companion})

    finer = "fp64" if flag == "truth" else "fp32"
    judge(simulate("", finer, data=1)).undecided(f"the {flag}")
    judge(gradients("", finer, data=1), "bf16", gradients).undecided("more than rounding")
    judge(gradients("", finer).scale(UP, 2)).undecided(UP)
    judge(simulate("", finer, shapes={"other": (3,)})).refused(f"--{flag}", "none of the reference's gradients")


def test_a_repeat_widens_the_bounds():
    def noisy(layout, seed):
        return gradients(layout).edit("grad/*", lambda e: perturbed(e.values, 2e-3, e.key, seed))

    diff(noisy("", 0), noisy("ddp=2", 1)).fails("unexplained")
    assert diff(noisy("", 0), noisy("ddp=2", 1), repeat=noisy("", 2)).passes().repeat
    diff(noisy("", 0), noisy("ddp=2", 1).perturb(UP, 0.05), repeat=noisy("", 2)).fails("unexplained", tensors=UP)


@pytest.mark.parametrize(
    ("precision", "declared", "error"), [("fp64", {"floor": "fp32"}, 1e-7), ("fp32", {"tf32": True}, 2e-3)]
)
def test_declared_coarser_arithmetic_widens_the_bounds(precision, declared, error):
    run = gradients("ddp=2", precision).perturb("grad/*", error)
    diff(gradients("", precision), run).fails("unexplained")
    diff(gradients("", precision), run.set(precision={"compute": precision, **declared})).passes()


def test_a_user_sets_bounds_and_leaves_keys_out():
    def judge(*flags):
        return diff(gradients(), gradients("fsdp=2").perturb(UP, 0.01), *flags)

    assert judge("--bound", "*.up.*=0.011").passes().overrides == [{"pattern": "*.up.*", "bound": 0.011, "matched": 1}]
    judge("--bound", "*.up.*=0.009").fails("unexplained", tensors=UP)
    judge("--bound", "grad/*=0.1", "--bound", "grad/head*=1e-9").fails("unexplained", tensors="grad/head.weight")
    assert judge("--bound", "grad/*=0.1").passes().power["scale"] >= 0.1
    result = judge("--ignore", UP).passes()
    assert result.overrides == [{"pattern": UP, "matched": 1}] and len(result.tensors) == len(SHAPES) - 1
    judge("--ignore", "grad/block.upp.weight").refused("matches no key", UP)
    for bad in ("grad/*", "grad/*=", "grad/*=-1", "grad/*=nan", "grad/*=5%"):
        judge("--bound", bad).refused("--bound", "relative error")


@pytest.mark.parametrize(
    "line",
    [
        "ref job --ignore A B --json -",
        "--ignore A B ref job --json -",
        "--ignore A --ignore B ref job --json -",
        "ref --ignore A B job --json -",
        "--ignore A B --json - ref job",
        "--ignore=A ref --ignore B job --json -",
        "--json - --ignore A B -- ref job",
    ],
)
def test_a_flag_takes_several_patterns_and_leaves_the_captures(gradparity, tmp_path, line):
    patterns = {"A": UP, "B": "grad/head.weight"}
    gradients().write(tmp_path / "ref")
    gradients("fsdp=2").perturb(patterns["A"], 0.01).perturb(patterns["B"], 0.01).write(tmp_path / "job")
    words = [patterns.get(word, word).replace("=A", f"={UP}") for word in line.split()]
    report = json.loads(gradparity("diff", *words, cwd=tmp_path, code=0).stdout)
    assert report["runs"][0]["overrides"] == [{"pattern": pattern, "matched": 1} for pattern in patterns.values()]
    assert report["runs"][0]["captures"] == {"reference": "ref", "candidate": "job"}
    gradparity(*shlex.split(report["command"])[1:], cwd=tmp_path, code=0)


@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_errors_just_above_the_stated_power_are_caught(precision, measured):
    def judge(spoil=lambda run: run):
        truth = gradients("", "fp64") if measured else None
        return diff(gradients("", precision), spoil(gradients("fsdp=3", precision)), truth=truth)

    power = judge().passes().power
    assert power["scale"] <= power["overall"] <= power["weakest"] < 0.3
    margin = 1.02
    assert judge(lambda run: run.perturb("grad/*", margin * power["overall"])).code == 1
    for name in SHAPES:
        assert judge(lambda run, key=f"grad/{name}": run.perturb(key, margin * power["weakest"])).code == 1
    for sign in (1, -1):
        assert (
            judge(lambda run, s=sign: run.scale(power["weakest_tensor"], 1 + s * margin * power["weakest"])).code == 1
        )
        judge(lambda run, s=sign: run.scale("grad/*", 1 + s * margin * power["scale"])).fails("wrong_scale")


@pytest.mark.parametrize("factor", [0.99, 1.01])
@pytest.mark.parametrize("measured", [False, True])
def test_one_percent_of_common_scale_is_caught_in_bf16(factor, measured):
    run = simulate("fsdp=4", "bf16").scale("grad/*", factor)
    result = diff(simulate("", "bf16"), run, truth=simulate("", "fp64") if measured else None)
    result.fails("wrong_scale", factor=pytest.approx(factor, abs=0.002))
    assert result.tensor(UP)["error"] < result.tensor(UP)["bound"]


def test_one_wild_element_is_caught_within_the_bound():
    shapes = {"wide": (400, 400)}
    run = gradients("ddp=2", "bf16", shapes=shapes)
    run.poke("grad/wide", 3 * np.abs(run.whole[0, "grad/wide"]).max())
    diff(gradients("", "bf16", shapes=shapes), run).fails("unexplained", "one element")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_gradient_that_cancels_need_only_stay_small(precision):
    def run(layout, dtype, residue):
        return gradients(layout, dtype).edit(UP, lambda e: perturbed(e.values, 1e3, layout) * 1e-3 * residue)

    residue = {"fp32": 1e-7, "bf16": 1e-3}[precision]
    for truth in (None, run("", "fp64", 1e-16)):
        result = diff(run("", precision, residue), run("ddp=2", precision, residue), truth=truth).passes()
        assert UP in " ".join(result.notes) and result.power["weakest_tensor"] != UP
        assert diff(run("", precision, residue), run("ddp=2", precision, 0.1), truth=truth).code == 1


@pytest.mark.parametrize(("factor", "cause"), [(0, "missing_gradient"), (-1, "wrong_scale")])
def test_a_multiple_of_what_may_be_residue_never_passes(factor, cause):
    def judge(size, tokens, measured=False):
        reference, candidate, truth = (
            simulate(layout, precision)
            .keep("grad/*|loss|tokens")
            .scale(UP, size)
            .edit("tokens", lambda e: e.values * 0 + tokens)
            for layout, precision in (("", "fp32"), ("ddp=1", "fp32"), ("", "fp64"))
        )
        return diff(reference, candidate.scale(UP, factor), truth=truth if measured else None)

    judge(1e-7, 8).undecided("a gradient that cancels")
    judge(1e-7, 500).fails(cause)
    judge(1e-5, 8).fails(cause)
    judge(1e-7, 8, measured=True).fails(cause)


def test_the_result_is_the_same_on_any_number_of_threads(tmp_path):
    shapes = {"large": (700, 500), "small": (5,)}
    reference = simulate(shapes=shapes).write(tmp_path / "reference")
    candidate = simulate("fsdp=3", shapes=shapes).scale("grad/large", 2).write(tmp_path / "candidate")
    one, five = (diff(reference, candidate, env=os.environ | {"GRADPARITY_THREADS": n}) for n in "15")
    assert one.fails("wrong_scale").run == five.run
