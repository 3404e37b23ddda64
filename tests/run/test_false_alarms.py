"""Correct scenarios that once raised an alarm. Each raises it again without the code that is named beside it."""

import json
from pathlib import Path

import pytest

SCENARIOS = Path(__file__).with_name("false_alarms")


@pytest.mark.parametrize(
    ("name", "reason_code"),
    [
        ("ill_conditioned_element", None),  # the reference's own peak, in evidence/comparison.cpp
        ("chunked_loss_in_16_bits", None),  # the chunks, in reference/step.cpp
        ("input_of_several_blocks", None),  # the aliases, in Context::module
        ("position_embedding_under_cp", None),  # the context axis, in rules/cast/bits.cpp
        ("ill_conditioned_tokens", "may_be_rounding"),  # the excess, in NoiseModel::conceivable_factor
        ("few_tokens", "may_be_rounding"),  # are_few, in noise/model.cpp
        ("factor_in_the_reference_too", "may_be_rounding"),  # rounds_to_factor, in evidence/gradients.cpp
        ("later_gradient_at_its_bound", "may_be_rounding"),  # margin::kNearMiss
    ],
)
def test_a_correct_scenario_is_not_accused(gradparity, name, reason_code):
    done = gradparity("run", SCENARIOS / f"{name}.json", "--json", "-", code=3 if reason_code else 0)
    assert json.loads(done.stdout)["runs"][0].get("reason_code") == reason_code


@pytest.mark.parametrize(
    "name",
    [
        "shared_roundings",  # `expected`, in NoiseModel::conceivable_factor
        "far_truth_after_drift",  # is_within_far_truth, in decision/doubts.cpp
        "common_factor_in_the_reference_too",  # `shown`, in evidence/scale.cpp
    ],
)
def test_what_some_kernels_round_badly_is_no_fault(gradparity, name):
    """These differences arise with AVX-512's bf16 kernels, and the runs may pass with others."""
    assert gradparity("run", SCENARIOS / f"{name}.json").returncode in (0, 3)


def test_a_narrow_accumulator_rounds_again_after_each_axis(gradparity, tmp_path):
    """`stores`, in NoiseModel::balance. The alarm was raised with no reference."""
    done = gradparity("run", SCENARIOS / "narrow_accumulator_over_two_axes.json", "--capture", tmp_path, "--json", "-")
    gradparity("inspect", json.loads(done.stdout)["runs"][0]["captures"]["candidate"], code=0)
