"""Stock PyTorch jobs, recorded as sketches and judged with no reference."""

import balance_cases
import gradparity
import pytest
from launch import launch
from pytest import approx

ONE = [f"grad/{balance_cases.TARGET}"]
FINDINGS = {
    "never_synced": {"cause": "missing_sync", "tensors": ONE, "axis": "dp"},
    "no_sync_throughout": {"cause": "missing_sync", "axis": "ddp"},
    "summed_after_ddp": {"cause": "double_reduction", "tensors": ONE, "axis": "ddp"},
    "all_summed_after_ddp": {"cause": "double_reduction", "axis": "ddp"},
    "shards_summed": {"cause": "double_reduction", "tensors": ONE, "axis": "fsdp"},
    "never_cleared": {"cause": "stale_gradient", "step": 1},
    "dropped": {"cause": "missing_gradient", "tensors": ONE},
    "slightly_scaled": {"cause": "wrong_scale", "tensors": ONE, "factor": approx(1 + 1e-5, abs=1e-6)},
    "scaled_in_bf16": {"cause": "wrong_scale", "tensors": ONE, "factor": approx(1.02, abs=2e-3)},
    "one_shard_scaled": {"cause": "wrong_scale", "rank": 2, "factor": approx(1.5)},
    "one_replica_scaled": {"cause": "wrong_scale", "rank": 1, "factor": approx(1.5)},
    "compressed": {"cause": "cast_mismatch"},
    "narrow_accumulation": {"cause": "cast_mismatch"},
    "microbatch_lost": {"cause": "wrong_accumulation", "tensors": ONE},
    "microbatches_rescaled": {"cause": "wrong_accumulation", "factor": approx(0.5)},
    "local_norm": {"cause": "wrong_clip_norm", "axis": "fsdp"},
    "left_out_of_the_optimizer": {"cause": "not_updated", "tensors": [f"updated/{balance_cases.TARGET}"]},
    "summed_after_norm": {"cause": "double_reduction", "tensors": ONE},
    "hand_clip_of_shards": {"cause": "wrong_clip_norm", "axis": "fsdp"},
    "scaler_bypassed": {"cause": "wrong_scale", "factor": 256},
    "same_rows": {"cause": "data_mismatch", "axis": "ddp"},
}


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("balance")
    results = launch("balance_cases", balance_cases.WORLD, folder)
    return lambda name: results(name) and folder / name


@pytest.mark.parametrize("name", balance_cases.CORRECT)
def test_a_correct_job_passes_with_the_promised_power(captures, name):
    report = gradparity.inspect(captures(name))
    assert report.passed, report
    (run,) = report.runs
    assert run.power.balance <= (0.02 if name.endswith("bf16_reduce") else 1e-5)
    assert not any("leaves out" in note for note in run.notes), report
    assert "only a reference" in run.unchecked["forward"]


@pytest.mark.parametrize("name", balance_cases.FAULTY)
def test_a_fault_is_named(captures, name):
    report = gradparity.inspect(captures(name))
    assert report.verdict == "fail", report
    assert {field: getattr(report.findings[0], field) for field in FINDINGS[name]} == FINDINGS[name], report


def test_statistics_of_a_rank_s_own_rows_are_a_note(captures):
    (run,) = gradparity.inspect(captures("resnet_own_buffers")).runs
    assert any("running_mean" in note for note in run.notes)


def test_a_pass_claims_no_more_than_the_capture_can_show(captures):
    def run_of(name):
        return gradparity.inspect(captures(name)).runs[0]

    assert "clipping" in run_of("norm_only").checked
    assert "no known threshold" in run_of("by_value").unchecked["clipping"]
    assert any(note.startswith("no clip covers 2 gradients") for note in run_of("some_clipped").notes)
    notes = "\n".join(run_of("little_recorded").notes)
    assert "too little to show data ranks with the same batch or weights" in notes and ONE[0] in notes
    assert gradparity.inspect(captures("no_balance")).verdict == "inconclusive"


def test_the_balance_sees_what_a_comparison_in_bf16_cannot(captures):
    report = gradparity.diff(captures("one_microbatch"), captures("slightly_scaled"))
    assert [(finding.cause, finding.stage) for finding in report.findings] == [("wrong_scale", "balance")], report


def test_an_imbalance_that_the_reference_shares_is_a_note(captures):
    report = gradparity.diff(captures("ddp_scaled_on_purpose"), captures("fsdp_scaled_on_purpose"))
    assert report.passed and any("both runs modify it in the same way" in note for note in report.runs[0].notes), report


def test_a_meant_imbalance_can_be_left_out_or_bounded(captures):
    folder, pattern = captures("slightly_scaled"), f"balance/{balance_cases.TARGET}"
    assert gradparity.inspect(folder, ignore=pattern).passed
    assert gradparity.inspect(folder, bounds={pattern: 1e-4}).passed
    assert not gradparity.inspect(folder, bounds={pattern: 5e-6}).passed


def test_a_second_sum_after_ddp_is_named_against_a_reference_too(captures):
    assert gradparity.diff(captures("ddp"), captures("all_summed_after_ddp")).cause == "double_reduction"


def test_a_parameter_takes_at_most_64_kib_a_rank_and_step(captures):
    parameters = len(list(balance_cases.toy.Model().parameters()))
    assert max(path.stat().st_size for path in captures("many_microbatches").iterdir()) <= parameters * 64 << 10
