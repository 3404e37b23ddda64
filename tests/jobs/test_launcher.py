"""What `check` and `record` do around a job: the reference, the endings, and what they leave behind."""

import sys
from concurrent.futures import ThreadPoolExecutor

import gradparity as package
import pytest
from checking import Checked, torchrun
from isolation.ways import WAYS, Marked, fill, in_both_ways, state_of

ALL = "data forward loss backward balance gradients update"


def loop(folder, habits, *flags, **variables):
    return Checked(folder, torchrun(f"plain_loop.py {habits}"), *flags, **variables)


@pytest.mark.basic
@in_both_ways
def test_a_job_that_saves_at_every_step_leaves_all_as_it_was(way, tmp_path):
    folder = fill(tmp_path, dict.fromkeys(["last.pt", "notes.txt", "settings.txt", "saves/old/weights"], "own"))
    before, marked = state_of(folder), Marked()
    checked = loop(folder, "saves children warm_up workers", within=WAYS[way], **marked.variables).passes(ALL)
    assert "steps 0 to 4" in checked.notes and "rate in step 3 is 0.002" in str(checked.run["warnings"])
    assert state_of(folder) == before and marked.processes() == [] and checked.run["protection"] == way
    kept = sorted(path.name for path in (folder / "gradparity-check").iterdir())
    assert kept == ["candidate", "candidate.log", "reference", "reference.log"]


@pytest.mark.basic
@pytest.mark.parametrize(
    ("habits", "flags"), [("drawn", []), ("accumulates", ["--sketch"]), ("left", ["--start", "4", "--steps", "2"])]
)
def test_the_reference_gets_the_same_rows_and_masks(tmp_path, habits, flags):
    loop(tmp_path, habits, *flags).passes(ALL).is_repeated_by_the_kept_captures()


@pytest.mark.basic
@pytest.mark.parametrize(("habits", "cause"), [("too_large drawn", "wrong_scale"), ("mean_of_means", "loss_weighting")])
def test_the_reference_computes_its_own_loss(tmp_path, habits, cause):
    loop(tmp_path, habits).is_repeated_by_the_kept_captures().fails(cause)


def test_a_trained_tensor_outside_the_model_is_checked(tmp_path):
    loop(tmp_path, "temperature").fails("missing_sync")
    loop(tmp_path, "temperature synced").passes(ALL)


def test_what_is_wrong_in_both_runs_alike_is_a_warning(tmp_path):
    assert "matches its reference, so both may have this fault" in str(
        loop(tmp_path, "forgets_one").passes(ALL).run["warnings"]
    )


def test_the_rank_whose_rate_is_not_rank_0s_is_named(tmp_path):
    checked = loop(tmp_path, "own_rates")
    assert checked.code == 1 and checked.run["findings"][0]["rank"] == 1, checked


def test_rows_that_can_be_neither_replayed_nor_joined_give_no_verdict(tmp_path):
    checked = loop(tmp_path, "python_rows temperature synced").has_no_verdict("it got a different batch")
    assert checked.is_repeated_by_the_kept_captures().run["reason_code"] == "reference_differs"


def test_a_reference_that_crashes_gives_no_verdict(tmp_path):
    checked = loop(tmp_path, "", "--reference", "exit 7").has_no_verdict("the reference crashed (exit 7)")
    assert checked.is_repeated_by_the_kept_captures().run["reason_code"] == "no_reference"


@pytest.mark.basic
def test_a_crash_gives_its_cause_without_values_and_the_end_of_the_output(tmp_path):
    checked = loop(tmp_path, "raises").has_no_verdict("ValueError: a bad batch: tensor(...)")
    assert "the last words of the job" in checked.said and "grad_fn" not in checked.report
    assert checked.is_repeated_by_the_kept_captures().run["reason_code"] == "run_failed"


def test_a_job_that_never_steps_gives_no_verdict(tmp_path):
    checked = loop(tmp_path, "never_steps", "--no-reference").has_no_verdict("before an optimizer took step 0")
    assert checked.run["reason_code"] == "no_optimizer_step"


@pytest.mark.basic
@pytest.mark.parametrize(
    ("script", "why"), [("exit 0", "without a step"), ("exit 7", "crashed (exit 7)"), ("sleep 600", "--timeout 1")]
)
def test_a_command_that_trains_nothing_gives_no_verdict(tmp_path, script, why):
    assert (
        "| hello" in Checked(tmp_path, ["sh", "-c", f"echo hello; {script}"], "--timeout", "1").has_no_verdict(why).said
    )


@pytest.mark.basic
def test_the_job_s_own_sitecustomize_runs_and_its_tracker_is_off(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    (tmp_path / "wandb.py").write_text("def init(mode): print('the tracker is', mode)")
    command = [sys.executable, "-c", "import wandb; wandb.init(mode='online')"]
    said = Checked(tmp_path, command, PYTHONPATH=str(tmp_path)).said
    assert "| customised" in said and "the tracker is disabled" in said


def test_an_installed_adapter_that_fails_gives_no_verdict(tmp_path):
    (tmp_path / "own-1.dist-info").mkdir()
    (tmp_path / "own-1.dist-info/METADATA").write_text("Name: own\nVersion: 1\n")
    (tmp_path / "own-1.dist-info/entry_points.txt").write_text("[gradparity.adapters]\nown = own:Own\n")
    source = "from gradparity.adapters import Adapter\nclass Own(Adapter):\n def gradient(self, p): return p.renamed"
    (tmp_path / "own.py").write_text(source)
    loop(tmp_path, "", "--no-reference", PYTHONPATH=str(tmp_path)).has_no_verdict("no attribute 'renamed'")


@pytest.mark.basic
def test_record_makes_a_capture_and_replaces_none(tmp_path, gradparity):
    command = ["record", "--out", tmp_path, "--steps", "3", "--", *torchrun("plain_loop.py")]
    gradparity(*command, code=0)
    assert len(list(tmp_path.glob("step*"))) == 6 and package.inspect(tmp_path).passed
    assert "--overwrite" in gradparity(*command, code=2).stderr


def test_two_nodes_record_into_one_folder(tmp_path, gradparity):
    command = torchrun("plain_loop.py saves", ranks=1)
    lines = [[*command[:3], "--nnodes=2", f"--node-rank={node}", *command[3:]] for node in (0, 1)]
    with ThreadPoolExecutor() as nodes:
        list(nodes.map(lambda line: gradparity("record", "--out", ".", "--", *line, cwd=tmp_path, code=0), lines))
    assert len(list(tmp_path.glob("step*"))) == 4 and package.inspect(tmp_path).runs[0].layout == "ddp=2"


def test_a_test_suite_checks_a_command_in_one_line():
    assert "balance" in package.check(torchrun("plain_loop.py"), reference=False).runs[0].checked
    with pytest.raises(package.ParityError, match="crashed"):
        package.check(["false"])


@pytest.mark.basic
@pytest.mark.parametrize(
    "words",
    [
        [],
        ["--steps", "0", "--", "true"],
        ["--", "no-such-program"],
        ["--reference", "x", "--no-reference", "--", "true"],
    ],
)
def test_bad_usage(tmp_path, gradparity, words):
    gradparity("check", *words, cwd=tmp_path, code=2)
