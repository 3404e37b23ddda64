"""Runs that start late, skip or abort a step, or leave nothing to compare; and `inspect` and `explain`."""

import re
from pathlib import Path

import numpy as np
import pytest
from diagnose.synthetic import Capture, call, diff, inspect, program, simulate

UP = "grad/block.up.weight"


def test_gradients_alone_are_judged():
    def judge(run):
        return diff(simulate(steps=2).keep("grad/*"), run.keep("grad/*").set(precision=None, max_norm=None))

    judge(simulate("fsdp=2", steps=2)).passes(unchecked="state data forward loss backward clipping update")
    judge(simulate("fsdp=2", steps=2).perturb(UP, 0.01, step=1)).fails("unexplained", step=1)


def test_comparing_nothing_never_passes():
    diff(simulate(), simulate("ddp=2", steps=2).steps(1)).undecided("no step in common")
    diff(simulate().drop("grad/*"), simulate("ddp=2")).undecided("no gradient")
    diff(simulate(), simulate("ddp=2").keep("loss")).undecided("no gradient and no parameter")
    diff(*(simulate().keep("grad/*").scale("grad/*", 0) for _ in "ab")).undecided("every gradient is exactly zero")
    diff(simulate(), simulate("ddp=2"), "--ignore", "grad/*").undecided("no gradient could be compared")


def test_a_broken_reference_gives_no_verdict():
    diff(simulate().poke(UP, np.nan), simulate("ddp=2")).undecided("the reference has a NaN")
    diff(simulate("fsdp=2").drop(UP, ranks=[1]), simulate()).undecided("no rank of the reference holds all")
    diff(simulate("ddp=2").scale(UP, 2, ranks=[1]), simulate()).undecided("own replicas")
    diff(simulate().keep("param/*").set(aborted="out of memory"), simulate()).undecided("out of memory")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_late_start_needs_the_optimizer_state_for_its_updates(precision):
    def late():
        return simulate("fsdp=2", precision, steps=4).steps(2, 3)

    reference = simulate("", precision, steps=4)
    assert "only the common steps" in diff(reference, late()).passes(unchecked="").notes[0]
    diff(reference, late().drop("state/*")).passes(unchecked="update")
    diff(reference, late().scale("state/*", 0, step=2)).fails("initial_state", step=2, tensors="state/*")
    diff(reference, late().perturb("updated/head*", 0.02, step=2)).fails("wrong_update", step=2)
    diff(reference, late().drop("state/*").scale("grad/*", 2, step=3)).fails("wrong_scale", step=3)


def overflowed(layout, steps=2, **where):
    """The last step overflows, and these ranks skip it."""
    run, last = simulate(layout, "fp16", steps), steps - 1
    run.poke(UP, np.inf, step=last).poke("grad_norm", np.inf, step=last).drop("clipped/*", step=last)
    run.edit("updated/*", lambda e: e.cut(run.whole[last, f"param/{e.name}"]), step=last, **where)
    return run.set(skipped=True, step=last, **where)


def test_a_skipped_step_is_no_fault_if_all_ranks_agree():
    diff(overflowed(""), overflowed("fsdp=2")).passes()
    diff(overflowed(""), simulate("fsdp=2", "fp16", 2)).passes()
    diff(overflowed("", 1), overflowed("fsdp=2", 1)).undecided("loss scaler")
    diff(overflowed(""), overflowed("fsdp=2", ranks=[0])).fails("non_finite", "only rank 0 skipped")
    diff(simulate(), simulate("ddp=2").keep("grad/*").set(ranks=[1], skipped=True)).fails("not_updated", rank=1)


@pytest.mark.parametrize("reached", ["param/*", "param/*|input/*", "param/*|input/*|activation/*|loss|tokens"])
def test_a_rank_that_died_gives_no_verdict(reached):
    run = simulate("ddp=3").drop("clipped/*|updated/*|grad*").set(aborted="timed out", collectives=[call()])
    run.keep(reached, ranks=[1]).set(ranks=[1], aborted="out of memory", collectives=[])
    diff(simulate(), run).undecided("ended early")


def test_an_aborted_step_is_judged_as_far_as_it_got():
    def stopped():
        return simulate("ddp=2").keep("input/*|param/*|activation/embed").set(aborted="out of memory")

    diff(simulate(), stopped().edit("input/*|activation/*", lambda e: e.values[:6])).undecided("out of memory")
    diff(simulate(), stopped().poke("activation/*", np.nan, ranks=[1])).fails("non_finite", rank=1)
    diff(simulate(), stopped().poke("input/*", 1234, ranks=[1])).fails("data_mismatch")


def test_copied_keys_prove_nothing():
    diff(simulate().set(copied=["param", "input"]), simulate("ddp=2")).passes(unchecked="state data")


def test_inspect_shows_a_capture():
    run = simulate("fsdp=2,tp=2", "bf16", steps=2)
    code, text = inspect(run)
    assert code == 0
    for words in ("ranks 4", "fsdp=2 (data), tp=2 (tensor)", "steps 0 to 1", "compute bf16, reduce fp32", "KiB"):
        assert words in text
    norm = re.search(r"grad/block.down.weight \[24, 48\] fp32 (\S+) fsdp: dim 0, tp: dim 1", text)[1]
    assert float(norm) == pytest.approx(np.linalg.norm(run.whole[0, "grad/block.down.weight"]), rel=0.05)
    assert "fsdp: partial mean, tp: replicated" in text


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda run: run.scale(UP, 2, ranks=[1]), "disagree along axis ddp"),
        (lambda run: run.scale("param/head*", 1.001, ranks=[1]), "initial_state"),
        (lambda run: run.scale("updated/head*", 1.001, ranks=[1]), "updated differently along axis ddp"),
        (lambda run: run.scale("grad_norm", 1.01), "wrong_clip_norm"),
        (lambda run: run.set(collectives=[call(keys=[UP])] * 2), "double_reduction"),
        (lambda run: run.set(collectives=[]).set(ranks=[0], collectives=[call()]), "collective_mismatch"),
        (lambda run: run.poke(UP, np.nan, ranks=[1]), "non_finite"),
    ],
)
def test_inspect_finds_what_needs_no_reference(spoil, words):
    code, text = inspect(spoil(simulate("ddp=2", "bf16")))
    assert code == 1 and words in text


def test_every_cause_is_explained_and_documented():
    names = re.findall(r"^(\w+) ", program("explain").stdout, re.MULTILINE)
    page = (Path(__file__).parents[2] / "docs" / "reports.md").read_text()
    assert len(names) == 28
    for name in names:
        text = program("explain", name).stdout
        assert all(word in text for word in ("Evidence", "PyTorch", "Megatron", "DeepSpeed", "What to try next"))
        assert f"`{name}`" in page


def test_explain_suggests_the_nearest_cause():
    done = program("explain", "mising_sync")
    assert done.returncode == 2 and 'did you mean "missing_sync"' in done.stderr


def test_an_ignored_nan_is_no_fault_of_a_norm_that_nobody_logged() -> None:
    def run(layout: str = "") -> Capture:
        return simulate(layout).keep("param/*|grad/*")

    apart = run("ddp=2").poke("grad/head.weight", np.nan).scale("grad/embed.weight", 1 + 3e-7, ranks=[1])
    diff(run(), apart, "--ignore", "grad/head.weight").passes()


def test_a_factor_is_in_doubt_only_if_the_reference_is_as_far_from_its_truth():
    def judge(own, factor):
        reference, run = simulate("", "bf16").keep("grad/*"), simulate("fsdp=2", "bf16").keep("grad/*")
        truth = simulate("", "fp64").keep("grad/*")
        return diff(reference.scale("grad/*", own), run.scale("grad/*", own * factor), truth=truth)

    judge(1.01, 1.012).undecided("rounding might explain that")
    judge(1.01, 1.03).fails("wrong_scale")
    judge(1.003, 1.012).fails("wrong_scale")
