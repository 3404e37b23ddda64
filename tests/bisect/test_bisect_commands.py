"""`bisect --vary` on a user's own command, and exit codes for `git bisect run`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

JOB = [sys.executable, "-S", str(Path(__file__).with_name("toy_job.py"))]


def varying(**settings):
    flags = [f"--vary={name}={values}" for name, values in settings.items()]
    return [*flags, "--", *JOB, *(f"{name}={{{name}}}" for name in settings)]


@pytest.fixture
def bisect(gradparity, tmp_path, monkeypatch):
    """Returns the report, having checked that no capture was left behind."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))

    def run(*arguments, code):
        done = gradparity("bisect", "--out", "out.json", "--json", "-", *arguments, code=code, cwd=tmp_path)
        assert os.listdir(tmp_path / "tmp") == []
        assert (tmp_path / "out.json").exists() == (code == 1)
        return json.loads(done.stdout)

    return run


def test_it_finds_the_settings_that_diverge_together(bisect, tmp_path):
    report = bisect(*varying(sharded="0,1,2", compiled="0,1", fused="0,1"), "into={capture}", code=1)
    assert report["runs"][0]["findings"][0]["cause"] == "wrong_scale"
    assert report["bisection"]["needs"] == ["sharded=1", "fused=1"]
    assert report["bisection"]["complete"]
    assert json.loads((tmp_path / "out.json").read_text()) == {"sharded": "1", "compiled": "0", "fused": "1"}


def test_arguments_pass_as_they_are(bisect, tmp_path):
    odd = "$(touch x); '{text}' [a,b] * {other} --json"
    report = bisect("--capture", "kept", *varying(text="a b,{capture}"), "log=log", "odd=" + odd, code=0)
    seen = [json.loads(line) for line in next(tmp_path.glob("kept/*/log")).read_text().splitlines()]
    assert [(run["text"], run["odd"]) for run in seen] == [(v, odd.replace("{text}", v)) for v in ("a b", "{capture}")]
    assert [run["layout"] for run in report["runs"]] == ["baseline", "text={capture}"]


@pytest.mark.parametrize(("mode", "reason"), [("crash", "exit 1"), ("silent", "step"), ("hang", "--timeout")])
def test_a_run_that_breaks_is_never_a_pass(bisect, mode, reason):
    report = bisect("--timeout", "2", *varying(mode=f"fine,{mode}"), code=3)
    assert reason in report["runs"][1]["reason"]
    assert "node17" not in json.dumps(report)


def test_a_crash_leaves_the_minimum_unproven(bisect):
    found = bisect(*varying(sharded="0,1", fused="0,1", mode="fine,crash"), code=1)["bisection"]
    assert found["needs"] == ["sharded=1", "fused=1"]
    assert {"change": "mode=crash", "outcome": "unknown"} in found["trials"]
    assert not found["complete"]


def test_a_baseline_that_crashes_ends_it(bisect):
    assert len(bisect(*varying(mode="crash,fine"), code=3)["runs"]) == 1


def test_a_reference_can_convict_the_baseline(bisect, tmp_path):
    subprocess.run([*JOB, "into=reference"], cwd=tmp_path, check=True)
    report = bisect("--reference", "reference", "--capture", "kept", *varying(sharded="1,0"), "fused=1", code=1)
    assert report["bisection"]["needs"] == []
    assert len(list(tmp_path.glob("kept/*/1/*.safetensors"))) == 1


def test_an_interrupt_ends_the_command_and_keeps_the_best(gradparity, tmp_path):
    # The run that hangs comes late, among those that prove the minimum.
    settings = varying(sharded="0,1", fused="0,1", mode="fine,hang,late")
    arguments = ["bisect", "--out", "out.json", "--capture", "kept", *settings, "log=log"]

    def log():
        return "".join(path.read_text() for path in tmp_path.glob("kept/*/log"))

    with subprocess.Popen(gradparity.command_line(*arguments), cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
        while job.poll() is None and not (log().endswith("\n") and "hang" in log()):
            time.sleep(0.02)
        job.send_signal(signal.SIGINT)
        assert "interrupted" in job.communicate(timeout=60)[0]
    assert job.returncode == 1
    assert json.loads((tmp_path / "out.json").read_text()) == {"sharded": "1", "fused": "1", "mode": "fine"}
    assert not Path("/proc", str(json.loads(log().splitlines()[-1])["pid"])).exists()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--vary", "a=0,1"], "needs a command"),
        (["--vary", "a=0,1", "--", "true", "{b}"], "the command has no {a}"),
        (["--vary", "a=0", "--", "true", "{a}"], "at least two values"),
        (["--vary", "a", "--", "true", "{a}"], "NAME=A,B"),
        (["--vary", "a=0,1", "--vary", "a=2,3", "--", "true", "{a}"], "given twice"),
        (["--vary", "a=0,1", "--layout", "tp=2", "--", "true", "{a}"], "--layout is for scenarios"),
        (["--vary", "a=0,1", "--", "./missing", "{a}"], "cannot start ./missing"),
        (["--vary", "a=0,1", "--", "true", "{a}", "{capture}"], "must record into {capture}"),
        (["--vary", "a=0,1", "--out", "x", "--json", "x", "--", "true", "{a}"], "both write to x"),
        (["--", "true"], "--vary"),
    ],
)
def test_bad_usage(gradparity, tmp_path, arguments, reason):
    assert reason in gradparity("bisect", *arguments, code=2, cwd=tmp_path).stderr


def test_git_bisect_finds_the_commit_past_one_with_no_verdict(gradparity, tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, env=environment, text=True)

    git("init", "-q")
    subprocess.run([*JOB, "into=reference"], cwd=tmp_path, check=True)
    for number, state in enumerate(["good", "good", "damaged", "damaged", "damaged", "good", "bad", "bad"]):
        subprocess.run([*JOB, "into=candidate", "sharded=1", f"fused={int(state == 'bad')}"], cwd=tmp_path, check=True)
        if state == "damaged":
            (tmp_path / "candidate" / "step0.rank0.safetensors").write_bytes(b"cut")
        git("add", ".")
        git("commit", "-q", "--allow-empty", "-m", f"{state} {number}")
    git("bisect", "start", "HEAD", "HEAD~7")
    git("bisect", "run", *gradparity.command_line("diff", "reference", "candidate", "--git-bisect"))
    assert git("log", "-1", "--format=%s", "refs/bisect/bad").strip() == "bad 6"
    assert "git bisect skip" in git("bisect", "log")
