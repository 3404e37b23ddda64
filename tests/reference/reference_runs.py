"""Runs a scenario, and reads the fp64 reference's capture."""

import json

from safetensors.torch import load_file


def run_scenario(gradparity, folder, scenario, code=0):
    path = folder / "scenario.json"
    path.write_text(json.dumps(scenario))
    return gradparity("run", path, "--layout", "single", "--precision", "fp64", "--capture", folder / "out", code=code)


def truth_of(gradparity, folder, scenario):
    """One dictionary of tensors a step."""
    run_scenario(gradparity, folder, scenario)
    steps = range(scenario["train"]["steps"])
    return [load_file(folder / "out" / "truth" / f"step{step}.rank0.safetensors") for step in steps]


def under(prefix, tensors):
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def assert_near(ours, theirs, bound):
    """The same names, each within this relative L2 error."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert ours[name].shape == expected.shape, name
        error, size = (ours[name] - expected).norm().item(), expected.norm().item()
        assert error <= bound * size, f"{name}: {error:.1e} of {size:.1e}"
