"""What a report tells its reader to record, and what it keeps of a line's path."""

import os

import pytest
from synthetic import call, diff, program, simulate


@pytest.mark.parametrize(
    ("dropped", "stage", "advice"),
    [
        ("param/*|buffer/*|state/*", "state", "record param/*"),
        ("input/*", "data", "record input/*"),
        ("activation/*", "forward", "record with activations=True"),
        ("loss", "loss", "log loss="),
        ("activation_grad/*", "backward", "record with activations=True"),
        ("grad_norm|clipped/*", "clipping", "log grad_norm=, or record clipped/*"),
        ("updated/*", "update", "updated/ keys in common; record both"),
    ],
)
def test_an_unchecked_stage_says_what_to_record(dropped, stage, advice):
    result = diff(simulate(), simulate("ddp=2").drop(dropped)).passes()
    assert advice in {item["stage"]: item["reason"] for item in result.unchecked}[stage]


@pytest.mark.parametrize("flag", ["--json", "--html", "--markdown", "--junit"])
@pytest.mark.parametrize(
    ("written", "shown"),
    [("/home/ada/job/train.py:88", "~/job/train.py:88"), ("/scratch/ada/train.py:88", "/scratch/$USER/train.py:88")],
)
def test_a_line_from_another_writer_loses_the_user_s_name(tmp_path, flag, written, shown):
    calls = [call(keys=["grad/head.weight"]), call(keys=["grad/head.weight"], phase="sync", at=written)]
    simulate("ddp=2").set(collectives=calls).write(tmp_path / "job")
    user = os.environ | {"HOME": "/home/ada", "USER": "ada"}
    done = program("inspect", tmp_path / "job", "--brief", flag, "-", env=user)
    text = done.stdout.replace("\\", "")
    assert done.returncode == 1 and f"{shown} all-reduces" in text and "/ada/" not in text, text[-3000:]
