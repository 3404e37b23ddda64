"""`check --reference` with any command, and `bisect` on unedited ones."""

import json
import os
import shlex
import subprocess

import gradparity
import pytest
from checking import Checked, environment, torchrun

ALL = "data forward loss backward gradients update"
MAP = {
    "job": "blocks.*.both",
    "reference": ["blocks.*.gate.weight", "blocks.*.up.weight"],
    "transposed": True,
    "dim": 1,
    "groups": 2,
}


def job(switches="", ranks=2):
    return torchrun(f"switches.py {switches}", ranks)


def check(folder, own, other, *flags):
    return Checked(folder, job(*own), "--reference", shlex.join(job(*other)), *flags)


@pytest.mark.basic
def test_a_sharded_reference_gets_the_rows_and_draws_and_the_report_lists_the_differences(tmp_path):
    checked = check(tmp_path, ("--fsdp --noise --dropout --seed 1 --lr 0.01", 3), ("--noise --dropout",))
    checked.passes(ALL).is_repeated_by_the_kept_captures()
    said = "\n".join(checked.run["differences"])
    for text in ("fsdp=3 in the job, and ddp=2", "lr: 0.01 in the job, and 0.003", "other values", "other samples"):
        assert text in said


@pytest.mark.basic
@pytest.mark.parametrize(
    "other", [("--accumulate 3 --seed 1", 1), ("--rows 8 --seed 1",), ("--tp --seed 1",)], ids=lambda each: each[0]
)
def test_a_fault_shows_whichever_way_the_reference_takes_its_rows(tmp_path, other):
    finding = check(tmp_path, ("--kernel wrong",), other).fails("backward_divergence")
    # Under a tensor axis the gradient of a block's input is known only as that of the output before it.
    assert finding["tensors"] == ["activation_grad/blocks.0" if "--tp" in other[0] else "input_grad/blocks.1"]


def test_ranks_that_cannot_share_the_rows_equally_get_no_verdict(tmp_path):
    check(tmp_path, ("--rows 8", 1), ("", 3)).has_no_verdict("cannot take equal shares")


def test_in_bf16_another_kernel_may_round_otherwise_but_not_be_one_percent_off(tmp_path):
    run = check(tmp_path, ("--bf16 --kernel rounds",), ("--bf16",)).passes(ALL).run
    assert run["bounds"] == "measured" and run["differences"] == ["kernels: only the job has OwnSilu"]
    assert check(tmp_path, ("--bf16 --kernel wrong",), ("--bf16",)).fails("backward_divergence")["module"] == "blocks.1"


def test_two_layouts_with_the_same_microbatches_are_sharp_in_bf16(tmp_path):
    run = check(tmp_path, ("--bf16 --fsdp",), ("--bf16",)).passes(ALL).run
    assert run["bounds"] == "same_bits" and run["power"]["weakest"] < 1e-3


@pytest.mark.parametrize(
    ("switch", "pin", "cause"), [("--lr 0.01", "settings", "wrong_update"), ("--seed 1", "batches", "data_mismatch")]
)
def test_a_pin_that_is_left_out_shows_the_difference(tmp_path, switch, pin, cause):
    check(tmp_path, (switch,), ("",), "--own", pin).fails(cause)


def test_a_wrappers_prefix_is_paired_and_a_log_that_differs_is_said_to_be_all(tmp_path):
    [warning] = check(tmp_path, ("",), ("--wrapped",)).passes(ALL).run["warnings"]
    assert "only a logged number differs" in warning and "switches.py:" in warning


def test_a_map_pairs_fused_and_transposed_weights_either_way(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "map.json").write_text(json.dumps({"names": [MAP]}))
    report = gradparity.check(job("--fsdp --one-projection"), reference=job("--fsdp"), map="map.json", sketch=True)
    assert set(ALL.split()) <= set(report.runs[0].checked)
    reverse = MAP | {"job": MAP["reference"], "reference": MAP["job"], "dim": 0}
    (tmp_path / "map.json").write_text(json.dumps({"names": [reverse]}))
    checked = check(tmp_path, ("--kernel wrong",), ("--one-projection", 1), "--map", "map.json")
    assert checked.fails("backward_divergence")["module"] == "blocks.1"


def test_names_without_a_partner_are_listed_with_the_nearest(tmp_path):
    check(tmp_path, ("--one-projection",), ("",)).has_no_verdict("blocks.0.both (nearest: blocks.0.")


@pytest.mark.basic
@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("{", "map.json"),
        ('{"names": []}', "map.json: names"),
        ('{"names": [{"job": "a.*", "reference": "b"}]}', "map.json: names[0]"),
        ('{"names": [{"job": "a", "reference": "b", "group": 2}]}', "groups"),
        (json.dumps({"names": [MAP | {"dim": 0}]}), "map.json: names[0]: the shapes do not fit"),
    ],
)
def test_a_damaged_map_is_refused_with_its_field(tmp_path, text, field):
    (tmp_path / "map.json").write_text(text)
    checked = check(tmp_path, ("--one-projection", 1), ("", 1), "--map", "map.json")
    assert checked.code == 2 and field in checked.said, checked


def bisect(folder, *words):
    line = [os.environ["GRADPARITY_PROGRAM"], "bisect", "--json", "-", *words]
    done = subprocess.run(line, cwd=folder, env=environment(), capture_output=True, text=True, timeout=900)
    assert done.returncode == 1, done.stderr
    return json.loads(done.stdout)


@pytest.mark.basic
def test_bisect_varies_an_unedited_script(tmp_path):
    report = bisect(
        tmp_path, "--vary", "seed=0,1", "--vary", "kernel=own,wrong", "--", *job("--seed {seed} --kernel {kernel}", 1)
    )
    assert report["bisection"]["needs"] == ["kernel=wrong"]


def test_bisect_finds_the_fewest_flags_and_variables_between_two_commands(tmp_path):
    good = job("--kernel own", 1)
    bad = ["FAST=1", *good[:-2], "--fsdp", "--kernel", "wrong"]
    report = bisect(tmp_path, "--good", shlex.join(["FAST=0", *good]), "--", *bad)
    assert report["bisection"]["needs"] == ["FAST=1", "--kernel wrong"]
