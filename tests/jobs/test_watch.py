"""`gradparity watch`: the job runs to its end, and some of its steps are checked."""

import json
import os
import signal
import subprocess
import sys
import time

import jsonschema
import pytest
from checking import SCRIPTS, Checked, environment, torchrun

PROGRAM = os.environ["GRADPARITY_PROGRAM"]


def watch(folder, what, *flags, **variables):
    return Checked(folder, torchrun(f"long_run.py {what}"), *flags, verb="watch", **variables)


def sampled(watched):
    return [step for each in watched.run["samples"] for step in range(each["first_step"], each["last_step"] + 1)]


def wait_for(report, is_ready):
    for _ in range(1200):
        if report.exists() and is_ready(run := json.loads(report.read_text())["runs"][0]):
            return run
        time.sleep(0.1)
    raise AssertionError(report.read_text())


@pytest.mark.basic
@pytest.mark.parametrize("what", ["", "fsdp", "compile scaler"])
def test_a_correct_job_passes_and_keeps_its_bits(tmp_path, what):
    (plain := tmp_path / "plain").mkdir()
    subprocess.run(torchrun(f"long_run.py {what}"), cwd=plain, env=environment(), check=True, capture_output=True)
    watched = watch(tmp_path, what).passes("balance clipping")
    for file in plain.iterdir():
        assert file.read_bytes() == (tmp_path / file.name).read_bytes(), file.name
    assert sampled(watched)[:6] == [0, 1, 16, 17, 32, 33]  # a step that a loss scaler skips may not count
    assert what or watched.fits_six_lines()
    assert what or "up to step 65 of 70;" in watched.notes
    assert what or "hooked: 0 1 16 17 32 33 64 65\n" in watched.said
    assert sorted(path.name for path in (tmp_path / "gradparity-watch").iterdir()) == ["candidate", "candidate.log"]
    jsonschema.validate(
        json.loads(watched.report), json.loads((SCRIPTS.parents[2] / "reports/report.schema.json").read_text())
    )


@pytest.mark.basic
@pytest.mark.parametrize(
    ("what", "cause", "step"),
    [
        ("unfreeze", "missing_sync", 22),
        ("unwrap", "missing_sync", 32),
        ("unfreeze_on_one", None, 32),
        ("never_clear", "stale_gradient", 33),
        ("clear_early", "wrong_accumulation", 33),
        ("fsdp local_clip", "wrong_clip_norm", 32),
        ("bad_device", "unexplained", 32),
    ],
)
def test_a_late_fault_is_found(tmp_path, what, cause, step):
    watched = watch(tmp_path, what)
    finding = watched.fails(cause or watched.run["findings"][0]["cause"])
    assert finding["step"] == step and (tmp_path / "last.pt").exists()
    assert finding["cause"] in watched.said and (what != "bad_device" or finding["rank"] == 1)
    assert [max(map(float, each["of_bound"].values())) > 1 for each in watched.run["samples"][:3]] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("what", ["unfreeze wrap_again", "probe", "skip_a_batch", "turns", "compile_step"])
def test_what_only_looks_like_a_fault_passes(tmp_path, what):
    watched = watch(tmp_path, what, "--every", "7").passes("balance")
    assert {0, 1, 28, 29, 63, 64} <= set(sampled(watched))


@pytest.mark.basic
@pytest.mark.parametrize(("what", "why"), [("full_disk", "could not write"), ("graph", "CUDA graph")])
def test_a_failure_of_ours_leaves_the_job_alone_and_is_no_pass(tmp_path, what, why):
    watch(tmp_path, what).has_no_verdict(why)
    assert (tmp_path / "last.pt").exists()


def test_a_job_that_fails_keeps_its_exit_code(tmp_path):
    command = ["sh", "-c", '"$@"; exit 42', "sh", *torchrun("long_run.py crash")]
    watched = Checked(tmp_path, command, verb="watch")
    assert (watched.code, watched.run["reason_code"], sampled(watched)) == (42, "run_failed", [0, 1, 16, 17])


@pytest.mark.basic
def test_a_job_with_no_optimizer_is_no_pass(tmp_path):
    Checked(tmp_path, [sys.executable, "-c", ""], verb="watch").has_no_verdict("made a PyTorch optimizer")


def test_stop_ends_the_job_and_its_shell(tmp_path):
    command = ["sh", "-c", '"$@"; touch went_on', "sh", *torchrun("long_run.py unfreeze")]
    watched = Checked(tmp_path, command, "--stop", verb="watch", STEPS="9999", PAUSE="0.05")
    assert watched.fails("missing_sync") and not {"last.pt", "went_on"} & set(os.listdir(tmp_path))
    kept = subprocess.run([PROGRAM, "inspect", "gradparity-watch/candidate"], cwd=tmp_path, capture_output=True)
    assert kept.returncode == 1 and b"missing_sync" in kept.stdout


def test_the_report_is_kept_current_and_a_signal_reaches_the_job(tmp_path):
    line = [PROGRAM, "watch", "--json", "report.json", "--every", "4", "--", *torchrun("long_run.py unwrap")]
    variables = environment(STEPS="9999", PAUSE="0.05")
    with subprocess.Popen(line, cwd=tmp_path, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert wait_for(tmp_path / "report.json", lambda run: True)["verdict"] == "inconclusive"
            assert wait_for(tmp_path / "report.json", lambda run: run["findings"])["verdict"] == "fail"
            assert process.poll() is None
        finally:
            process.send_signal(signal.SIGTERM)
        said = process.communicate(timeout=60)[1]
    assert said.count("missing_sync") == 1 and not (tmp_path / "last.pt").exists()


def test_the_report_does_not_grow_with_the_run(tmp_path):
    command = torchrun("long_run.py", 1)
    samples = Checked(tmp_path, command, "--every", "1", verb="watch", STEPS="1100").passes("balance").run["samples"]
    assert len(samples) <= 512 and sum(each["steps"] for each in samples) == samples[-1]["last_step"] + 1 == 1100


@pytest.mark.parametrize(
    ("kind", "bug", "codes"),
    [
        ("join", "", {0}),
        ("turns", "", {0}),
        ("turns", "bypass", {1}),
        ("turns", "clear_early", {1}),
        ("turns", "never_clear", {1, 3}),
        ("turns", "by_hand", {3}),
    ],
)
def test_steps_that_are_not_all_alike(tmp_path, kind, bug, codes):
    watched = Checked(tmp_path, torchrun(f"long_loops.py {kind}"), verb="watch", BUG=bug)
    assert watched.code in codes and sampled(watched)[-1] >= 64, repr(watched)
