"""`record` keeps a baseline, and `check --baseline` replays it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from checking import SCRIPTS, Checked, environment, torchrun

ALL = "data forward loss backward gradients update"
OTHER_WEIGHTS = (
    "the job's own initial weights are not the baseline's, as with another seed; --own weights makes that a finding"
)
DRAWS = "--noise --dropout"


def job(switches="", ranks=2):
    return torchrun(f"switches.py {switches}", ranks)


def record(folder, command, *flags):
    line = [os.environ["GRADPARITY_PROGRAM"], "record", "--out", folder / "baseline", *flags, "--", *command]
    subprocess.run(line, cwd=folder, env=environment(), check=True, capture_output=True, timeout=300)
    return folder / "baseline"


@pytest.fixture(scope="module")
def sketched(tmp_path_factory):
    return record(tmp_path_factory.mktemp("sketched"), job(DRAWS), "--sketch")


def test_a_whole_baseline_gives_another_layout_its_weights_rows_and_draws(tmp_path):
    baseline = record(tmp_path, job(DRAWS))
    checked = Checked(tmp_path, job(f"{DRAWS} --fsdp --seed 1", 3), "--baseline", baseline).passes(ALL)
    assert checked.is_repeated_by_the_kept_captures().run["warnings"] == [OTHER_WEIGHTS]
    Checked(tmp_path, job(f"{DRAWS} --lr 0.004"), "--baseline", baseline).fails("wrong_update")
    smaller = Checked(tmp_path, ["WIDTH=32", *job(f"{DRAWS} --rows 12")], "--baseline", baseline)
    assert "1/2 times as many rows" in smaller.fails("data_mismatch")["message"]


@pytest.mark.basic
def test_a_sketched_baseline_passes_other_rounding_and_names_a_real_change(tmp_path, sketched):
    assert sum(file.stat().st_size for file in sketched.rglob("*")) < 3 << 20
    Checked(tmp_path, job(f"{DRAWS} --kernel rounds"), "--baseline", sketched, OMP_NUM_THREADS="2").passes(
        f"state {ALL}"
    )
    changed = Checked(tmp_path, job(f"{DRAWS} --kernel wrong"), "--baseline", sketched)
    assert changed.fails("backward_divergence")["module"] == "blocks.1"


def test_a_sketched_baseline_gives_no_verdict_on_other_weights(tmp_path, sketched):
    Checked(tmp_path, job(f"{DRAWS} --seed 1"), "--baseline", sketched).has_no_verdict("holds no weights")


def test_the_baselines_samples_and_draws_hide_no_change_to_the_jobs_own(tmp_path, sketched):
    checked = Checked(tmp_path, job(f"{DRAWS} --no-sampler --one-seed"), "--baseline", sketched, LAST_TOKEN="30")
    said = [finding["message"] for finding in checked.run["findings"]]
    assert len(said) == 3 and all(
        any(text in each for each in said) for text in ("at index", "same samples", "one seed")
    )


@pytest.mark.basic
def test_a_stored_baseline_of_format_1_still_gives_its_rows_and_draws(tmp_path):
    stored = Path(__file__).with_name("baseline-format1")
    Checked(tmp_path, job(f"{DRAWS} --rows 4 --seed 1", 1), "--baseline", stored, WIDTH="2").passes(ALL)


@pytest.mark.basic
@pytest.mark.parametrize(
    ("name", "damage", "said"),
    [
        ("step1.rank1.safetensors", lambda data: data[:-100], "step1.rank1.safetensors"),
        ("pins/step0.rank1.safetensors", lambda data: data[:100], "pins/step0.rank1.safetensors"),
        ("pins/step0.rank0.safetensors", lambda data: data.replace(b"Forward", b"Backwrd"), "inputs.forwards"),
    ],
)
def test_a_damaged_baseline_is_refused_with_the_file(tmp_path, sketched, name, damage, said):
    file = shutil.copytree(sketched, tmp_path / "baseline") / name
    file.write_bytes(damage(file.read_bytes()))
    checked = Checked(tmp_path, job(DRAWS, 1), "--baseline", "baseline")
    assert checked.code == 2 and said in checked.said and "Traceback" not in checked.said, checked


@pytest.mark.basic
def test_a_check_never_replaces_its_baseline(tmp_path, sketched):
    kept = shutil.copytree(sketched, tmp_path / "gradparity-check" / "candidate")
    assert Checked(tmp_path, job(), "--baseline", kept).code == 2 and (kept / "step0.rank0.safetensors").exists()


def test_git_bisect_finds_the_commit(tmp_path):
    def git(*words):
        line = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words]
        return subprocess.run(line, cwd=tree, env=environment(), check=True, capture_output=True, text=True).stdout

    (tree := tmp_path / "tree").mkdir()
    script, command = (
        (SCRIPTS / "switches.py").read_text(),
        [*job("", 1)[:-1], "train.py", "--noise", "--kernel", "own"],
    )
    wrong = script.replace("1.01 if is_wrong else 1", "1.01")
    git("init")
    for name, text in {"good": script, "moved": f"\n{script}", "guilty": f"\n{wrong}", "last": f"\n\n{wrong}"}.items():
        (tree / "train.py").write_text(text)
        git("add", "train.py")
        git("commit", "-m", name)
        if name == "good":
            baseline = shutil.move(record(tree, command, "--sketch"), tmp_path)
    git("bisect", "start", "HEAD", "HEAD~3")
    git(
        "bisect",
        "run",
        os.environ["GRADPARITY_PROGRAM"],
        "check",
        "--baseline",
        baseline,
        "--git-bisect",
        "--",
        *command,
    )
    assert git("log", "-1", "--format=%s", "refs/bisect/bad").strip() == "guilty"
