"""Correct runs that look like a fault, each beside the fault that it looks like."""

import pytest
from diagnose.synthetic import call, diff, simulate


@pytest.mark.parametrize(("wide_elements", "code"), [(10_000, 0), (1000, 1)])
def test_a_narrow_reduction_is_of_features_only_if_wider_ones_carry_all_gradients(wide_elements, code):
    trace = [call("reduce_scatter", reduce="sum", dtype="bf16", elements=256), call(elements=wide_elements)]
    assert diff(simulate(), simulate("ddp=2").set(collectives=trace)).code == code


@pytest.mark.parametrize(("error", "code"), [(0.2, 0), (30, 1)])
def test_a_bias_that_cancels_keeps_the_rounding_of_its_own_layer(error, code):
    def small(run):
        return run.keep("grad/*").scale("grad/*", 1e-6).scale("grad/block.down.weight", 1e6)

    assert diff(small(simulate()), small(simulate("ddp=2").perturb("grad/block.down.bias", error))).code == code
