"""Audits the pin `sums`. Up to the first that it refuses, both runs have the same values, so no error has built up."""

from collections.abc import Callable

from ..pins.sums import JobSums, row_distance
from ..recording.audit import Audit
from ..recording.step import Step
from .noise import can_be_disturbed, disturbed

_TIMES_NOISE = 4
_NEARER = 0.5


def audit_sums(step: Step, sums: JobSums, distance_of_outputs: Callable[[], float], index: int) -> Audit | None:
    """`distance_of_outputs` makes the forward passes once more, and holds them against the job's."""
    refused = sums.refused
    if refused is None or not can_be_disturbed(step):
        return None
    with sums.all_taken() as own, disturbed(step.modules):
        distance_of_outputs()
    if not own or not refused.distance > _TIMES_NOISE * (noise := row_distance(refused.own, own[0])):
        return None
    # A module may return something else on purpose, such as a sum to which its caller adds the bias.
    with sums.all_taken():
        from_the_jobs = distance_of_outputs()
    with sums.repeated(False):
        if not from_the_jobs < _NEARER * distance_of_outputs():
            return None
    text = (
        f"the output of {refused.name}, which a tensor axis sums, is the first that differs: by {refused.distance:.1e},"
        f" where rounding gives {noise:.1e}"
    )
    advice = "look at what each rank computes for this sum, and at what is added before it, such as a bias"
    return Audit("sums", text, "forward_divergence", index, help=advice, keys=[f"activation/{refused.name}"])
