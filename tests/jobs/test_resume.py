"""`check --resume` names what a checkpoint does not bring back."""

import os
import shlex
import subprocess

import gradparity
import pytest
from checking import Checked, torchrun

ALL = "state data forward loss backward gradients update"


def job(switches, ranks=2):
    return torchrun(f"switches.py {switches}", ranks)


def check(folder, switches, second="", ranks=2):
    return Checked(folder, job(switches), "--resume", shlex.join(job(f"{switches} --resume {second}", ranks)))


@pytest.mark.basic
def test_a_whole_resume_passes_and_leaves_no_file(tmp_path):
    checked = (
        check(tmp_path, "--save 3 --dropout --scaler --in-background").passes(ALL).is_repeated_by_the_kept_captures()
    )
    assert "goes on from step 3" in checked.notes and os.listdir(tmp_path) == ["gradparity-check"]
    assert not [text for text in checked.run["warnings"] if "logged number" in text]


def test_the_second_run_may_have_another_layout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = gradparity.check(job("--save 2"), resume=job("--save 2 --resume --fsdp", 3))
    assert set(ALL.split()) <= set(report.runs[0].checked)


@pytest.mark.basic
def test_all_that_is_lost_is_named(tmp_path):
    run = check(tmp_path, "--save 3 --dropout --scaler", "--lose moments average scaler schedule generator").run
    said = [finding["message"] for finding in run["findings"]]
    assert {finding["cause"] for finding in run["findings"]} == {"not_restored"} and len(said) == 5, said
    for text, message in zip(
        ["optimizer's state", "moving average", "loss scale", "schedule", "random"], said, strict=True
    ):
        assert text in message
    assert all(key.endswith("/exp_avg") for key in run["findings"][0]["tensors"])
    assert "rounded" in run["findings"][0]["notes"][0]


@pytest.mark.parametrize(
    ("lost", "said"), [("step", "position in the data"), ("schedule", "later rates"), ("count", "move otherwise")]
)
def test_what_shows_in_no_tensor_of_the_checkpoint_is_named(tmp_path, lost, said):
    checked = Checked(
        tmp_path,
        job("--save 3 --by-stairs", 1),
        "--resume",
        shlex.join(job(f"--save 3 --by-stairs --resume --lose {lost}", 1)),
    )
    assert said in checked.fails("not_restored")["message"]


@pytest.mark.parametrize("lost", ["", "--lose moments"])
def test_a_job_that_saves_as_it_ends_is_judged_by_its_state(tmp_path, lost):
    checked = check(tmp_path, "--save 3 --steps 3 --fsdp", f"--steps 8 {lost}")
    checked.fails("not_restored") if lost else checked.passes("state")
    assert "gradients" not in checked.run["checked"]


def test_a_job_that_never_saves_gets_the_remedy(tmp_path):
    assert check(tmp_path, "").has_no_verdict("Have it save").run["reason_code"] == "no_checkpoint"


def test_diff_aligns_two_captures_by_an_offset(tmp_path):
    program = os.environ["GRADPARITY_PROGRAM"]
    subprocess.run(job("--save 3 --steps 3", 1), cwd=tmp_path, check=True, capture_output=True)
    for folder, start, switches in (("whole", "3", "--save 9"), ("resumed", "0", "--save 9 --resume")):
        line = [program, "record", "--out", folder, "--start", start, "--", *job(switches, 1)]
        subprocess.run(line, cwd=tmp_path, check=True, capture_output=True)
    assert gradparity.diff(tmp_path / "whole", tmp_path / "resumed", offset=3).passed
    assert gradparity.diff(tmp_path / "resumed", tmp_path / "whole", offset=-3).passed
    assert gradparity.diff(tmp_path / "whole", tmp_path / "resumed", offset=4).verdict == "fail"
