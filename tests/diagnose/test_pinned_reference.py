"""A reference that `check` made can be unlike its job, which then says nothing against the job."""

import pytest
from diagnose.synthetic import diff, simulate

CAVEATS = [{"code": "rng", "text": "it drew other numbers"}]


def pair(**header):
    return simulate().set(made_for="job", pins=["weights", "batches"], **header), simulate("ddp=2").set(run="job")


def test_a_caveat_turns_a_difference_into_no_verdict_and_leaves_a_pass():
    reference, job = pair(caveats=CAVEATS)
    assert "given the job's weights and batches" in " ".join(diff(reference, job).passes().notes)
    result = diff(reference, job.perturb("activation/*", 0.5))
    result.undecided("it drew other numbers")
    assert result.run["reason_code"] == "reference_differs"


def test_what_the_job_shows_by_itself_stands_despite_a_caveat():
    reference, job = pair(caveats=CAVEATS)
    diff(reference, job.scale("clipped/*", 2)).fails("wrong_clip_norm")


@pytest.mark.parametrize(("run", "code"), [("job", 3), ("another job", 1)])
def test_another_batch_is_the_reference_s_fault_only_if_it_was_made_for_this_job(run, code):
    assert diff(pair()[0], simulate("ddp=2", data=1).set(run=run)).code == code
