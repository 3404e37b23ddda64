"""`check` and `record` replace nothing in --out that is not theirs."""

import shutil
import subprocess
import sys

import pytest
from isolation.ways import WAYS, fill, in_both_ways, state_of

TRAINING = """
import shutil, sys, torch
for folder in sys.argv[1:]: shutil.rmtree(folder)
model = torch.nn.Linear(4, 2); optimizer = torch.optim.SGD(model.parameters(), 0.1)
for rows in torch.randn(9, 3, 4): model(rows).square().mean().backward(); optimizer.step(); optimizer.zero_grad()
"""
JOB = ["--", sys.executable, "-c", TRAINING]


@pytest.fixture(scope="module")
def checked_before(tmp_path_factory, gradparity):
    out = fill(tmp_path_factory.mktemp("out"), {"own.txt": "mine"})
    gradparity("check", "--out", out, *JOB, out, code=0)
    return out


def test_a_check_replaces_an_earlier_one_and_leaves_the_rest(checked_before, tmp_path, gradparity):
    out = shutil.copytree(checked_before, tmp_path / "out")
    assert len(list(out.iterdir())) == 5
    gradparity("check", "--out", out, "--", "true", code=3)
    assert sorted(path.name for path in out.iterdir()) == ["candidate", "candidate.log", "own.txt"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("echo mine >reference.log", "reference.log"),
        ("mkdir finer-candidate.log", "finer-candidate.log"),
        ("rm reference.log", "reference is in the way"),  # as after `record --out reference`
        ("cp candidate/* reference", "reference is in the way"),
        ("echo mine >reference/notes", "notes"),
        ("echo mine >reference/step7.rank0.safetensors", "reference is in the way"),
        ("mv reference baseline; ln -s baseline reference", "reference is in the way"),
    ],
)
def test_a_folder_with_others_files_in_the_way_is_refused_whole(checked_before, tmp_path, gradparity, change, named):
    out = shutil.copytree(checked_before, tmp_path / "out")
    subprocess.run(["sh", "-ec", change], cwd=out, check=True)
    before = state_of(out)
    assert named in gradparity("check", "--out", out, "--", "true", code=2).stderr and state_of(out) == before


def test_the_reference_does_not_find_the_job_s_capture(tmp_path, gradparity):
    gradparity(
        "check",
        "--",
        *JOB[1:-1],
        "import os; assert not os.listdir('gradparity-check')" + TRAINING,
        cwd=tmp_path,
        code=0,
    )


def test_record_replaces_a_capture_only_with_a_whole_one(checked_before, tmp_path, gradparity):
    out = fill(shutil.copytree(checked_before / "candidate", tmp_path / "out"), {"last.pt": "mine"})
    before = state_of(out)
    gradparity("record", "--out", out, "--overwrite", "--", "false", code=3)
    assert state_of(out) == before
    gradparity("record", "--out", out, "--overwrite", "--steps", 1, *JOB, out, code=0)
    assert sorted(path.name for path in out.iterdir()) == ["last.pt", "pins", "step0.rank0.safetensors"]
    assert state_of(out)[out / "last.pt"] == before[out / "last.pt"]


def test_record_never_replaces_a_checkpoint_that_is_named_like_a_capture(tmp_path, gradparity):
    before = state_of(fill(tmp_path, {"step100.rank0.safetensors": "weights"}))
    assert "but is none" in gradparity("record", "--out", tmp_path, "--overwrite", *JOB, code=2).stderr
    assert state_of(tmp_path) == before


@in_both_ways
def test_bisect_protects_its_command_which_may_be_record(way, tmp_path, gradparity):
    before = state_of(fill(tmp_path, {"run/last.pt": "mine"}))
    record = gradparity.command_line("record", "--out", "{capture}", "--steps", "{steps}", *JOB, "run")
    line = [*WAYS[way], *gradparity.command_line("bisect", "--vary", "steps=1,2", "--json", "-", "--", *record)]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert f'"{way}"' in done.stdout and state_of(tmp_path) == before, done.stderr
