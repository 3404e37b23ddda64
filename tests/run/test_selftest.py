"""The catalogue proves the harness: every fault is named, and no correct run is flagged."""

import json
import os
import re

import pytest


def test_the_catalogue_covers_every_cause(gradparity):
    faults = json.loads(gradparity("faults", "--json", code=0).stdout)
    causes = set(re.findall(r"^\w+", gradparity("explain", code=0).stdout, re.MULTILINE))
    assert len(faults) >= 30
    # The engine's ranks share one loss and one loss scale, and update no buffer. tests/public_bugs has a case for each.
    outside = {"loss_computation", "loss_scale_mismatch", "buffer_divergence"}
    audited = {"missing_wait", "shared_randomness", "wrong_schedule", "stale_copy"}  # see tests/jobs/test_given.py
    audited |= {"not_restored"}  # and test_resume.py
    assert {fault["cause"] for fault in faults} == causes - {"unexplained"} - outside - audited


def test_every_fault_is_named_and_no_twin_is_flagged(gradparity):
    totals = re.search(r"named (\d+)/(\d+), falsely flagged 0/(\d+)", gradparity("selftest", code=0).stdout)
    assert int(totals[1]) == int(totals[2]) > 500 and int(totals[3]) > 100


@pytest.mark.parametrize("seed", [840000, 840005])
def test_a_mean_of_means_is_named_where_the_microbatches_are_nearly_equal(gradparity, seed):
    """Under TP in 16 bits, it then moves the gradients no further than rounding does."""
    assert "named 32/32" in gradparity("selftest", "--fault", "mean_of_means", "--seed", seed, code=0).stdout


def test_a_sample_of_random_correct_scenarios_raises_no_alarm(gradparity):
    assert "falsely flagged 0/60" in gradparity("selftest", "--random", "60", "--seed", "50", code=0).stdout


def test_one_token_in_fp16_raises_no_alarm(gradparity, tmp_path):
    scenario = {
        "model": {
            "bias": False,
            "dim": 4,
            "dropout": 0.0,
            "family": "llama",
            "ffn": 2,
            "heads": 2,
            "kv_heads": 2,
            "layers": 1,
            "qk_norm": False,
            "tied": False,
            "unused": False,
            "vocab": 2,
        },
        "data": {"batch": 1, "ragged": False, "sequence": 1},
        "layouts": ["tp=2"],
        "precisions": ["fp16"],
        "seed": 0,
        "train": {"accumulation": 1, "steps": 1},
    }
    (tmp_path / "one.json").write_text(json.dumps(scenario))
    gradparity("run", tmp_path / "one.json", code=0)


@pytest.mark.parametrize("mode", [["--sketch", "--recorder-grade"], ["--no-reference", "--sketch"]], ids=" ".join)
def test_less_evidence_names_what_it_claims_to_and_raises_no_alarm(gradparity, mode):
    faults = json.loads(gradparity("faults", "--json", code=0).stdout)
    if "GRADPARITY_FRAMEWORKS" not in os.environ:  # the short run takes one fault of each cause
        faults = list({fault["cause"]: fault for fault in reversed(faults)}.values())
    unseen = [fault for fault in faults if fault["needs_reference"] and "--no-reference" in mode]
    output = gradparity("selftest", *mode, *(f"--fault={fault['name']}" for fault in faults), code=0).stdout
    assert re.search(
        rf"^{len(faults) - len(unseen)} faults: caught (\d+)/\1, named \1/\1, falsely flagged 0/", output, re.MULTILINE
    )
    assert output.count("needs a reference: ") == len(unseen)
    assert "falsely flagged 0/40" in gradparity("selftest", *mode, "--random", "40", "--seed", "50", code=0).stdout
