"""The judge takes steps with gaps between them, where the capture says that they are meant."""

import pytest
from diagnose.synthetic import diff, inspect, simulate


def sampled(layout, precision="fp32"):
    """Steps 0, 1 and 4."""
    return simulate(layout, precision, steps=5).steps(0, 1, 4).set(step=4, previous_step=1)


def test_a_correct_run_passes_across_a_gap():
    assert [step["step"] for step in diff(sampled(""), sampled("ddp=2")).passes().run["steps"]] == [0, 1, 4]
    code, shown = inspect(sampled("ddp=2"))
    assert code == 0 and "steps 0, 1 and 4" in shown


def test_a_fault_after_the_gap_is_found_with_a_reference_and_without():
    diff(sampled(""), sampled("ddp=2").scale("grad/*", 2, step=4)).fails("wrong_scale", step=4)
    code, shown = inspect(sampled("ddp=2").scale("clipped/*", 2, step=4), "--brief")
    assert code == 1 and "wrong_clip_norm" in shown and "step 4" in shown


@pytest.mark.parametrize("gapped", ["reference", "candidate"])
def test_a_gap_in_one_run_alone_is_a_gap(gapped):
    def runs(precision):
        sides = {"reference": "", "candidate": "ddp=2"}.items()
        return [sampled(mesh, precision) if side == gapped else simulate(mesh, precision, 5) for side, mesh in sides]

    assert "steps 0, 1 and 4" in diff(*runs("bf16")).passes().notes[0]
    reference, candidate = runs("fp32")
    diff(reference, candidate.scale("state/*", 0, step=4)).fails("initial_state", step=4)


@pytest.mark.parametrize("declared", [None, 2, 3, 4])
def test_a_gap_that_is_not_declared_is_a_lost_file(declared):
    diff(sampled(""), sampled("ddp=2").set(step=4, previous_step=declared)).refused("step2.rank0")


@pytest.mark.parametrize("last_step", [2**63 - 1, 2**64 - 1])
def test_the_largest_last_step_does_not_wrap_round_into_a_pass(last_step):
    reference = simulate(steps=2).steps(1)
    candidate = simulate("ddp=2", steps=2).steps(1)
    for file in candidate.files:
        file.header.update(step=0, last_step=last_step)
    diff(reference, candidate, "--offset", 1).undecided("was asked to record up to step")


def test_an_audit_of_a_step_past_all_bounds_is_still_a_finding():
    audit = {"code": "rng", "text": "the ranks drew alike", "cause": "shared_randomness", "step": 1e300}
    diff(simulate(), simulate("ddp=2").set(audits=[audit])).fails("shared_randomness", step=0)
