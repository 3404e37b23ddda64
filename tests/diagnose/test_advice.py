"""What a report tells its reader to do, and what it keeps of a line's path."""

import ast
import functools
import json
import os
import re
from pathlib import Path

import pytest
from synthetic import call, diff, program, simulate

ROOT = Path(__file__).parents[2]
COMMANDS = "check|watch|record|run|diff|inspect|bisect|selftest"
# The commands that can show the texts of some sources; the first entry that fits counts. Any other command's flag must
# follow that command's name, as in `diff --truth`.
SPEAKERS = {
    "harness/diagnose/causes.cpp": "",  # `explain` quotes the flags of frameworks
    "harness/diagnose/rules/own/": "check watch diff inspect",  # `run` always has a reference
    "harness/diagnose/rules/": "check watch diff inspect run",
    "harness/diagnose/": "check watch diff inspect",
    "harness/report/blocks.cpp": "check watch diff inspect run",
    "harness/report/summary.cpp": "check watch diff inspect run",
    "harness/report/terminal.cpp": "check watch diff inspect run bisect report",
    "harness/cli/check": "check",
    "harness/cli/diff.cpp": "diff",
    "harness/cli/inspect.cpp": "inspect",
    "harness/cli/watch.cpp": "watch",
    "harness/launch/job.cpp": "check record bisect",
    "harness/launch/spool.cpp": "watch",
    "harness/run/capture_policy.cpp": "run bisect",
    "harness/run/run_command.cpp": "run",
    "python/gradparity/audits/": "check",
    "python/gradparity/launching/job_run.py": "check record",
    "python/gradparity/launching/": "check",
    "python/gradparity/pins/": "check",
    "python/gradparity/recording/": "check watch record diff inspect",
    "python/gradparity/single_device/": "check",
    "python/gradparity/watching/": "watch",
}


@functools.cache
def flags_of(command):
    return set(re.findall(r"^ +(?:-\w, +)?(--[a-z-]+)", program(command, "--help").stdout, re.MULTILINE))


def texts_in(path):
    """The strings of a source file, without its comments and docstrings."""
    if path.suffix == ".cpp":
        found = re.findall(r"""//.*|'(?:\\.|[^'])'|((?:"(?:\\.|[^"\\])*"\s*)+)""", path.read_text())
        return [re.sub(r'"\s*"', "", text).strip()[1:-1] for text in found]
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
    return [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]


def test_no_advice_names_a_flag_that_its_command_lacks():
    lacking, count = [], 0
    for path in [*ROOT.glob("harness/**/*.cpp"), *ROOT.glob("python/**/*.py")]:
        name = path.relative_to(ROOT).as_posix()
        commands = next((words.split() for start, words in SPEAKERS.items() if name.startswith(start)), [])
        for text in texts_in(path) if commands else []:
            # A text that opens with a flag answers a user who has given it.
            for named, flag in re.findall(rf"(?:\b({COMMANDS}))?[ (`](--[a-z][a-z-]+)", text):
                count += 1
                lacking += [
                    (name, each, text) for each in ([named] if named else commands) if flag not in flags_of(each)
                ]
    assert lacking == [] and count > 30


def test_a_truth_is_not_asked_for_where_one_was_given_and_set_aside():
    reference = simulate("", "bf16").keep("grad/*")
    run = simulate("fsdp=2", "bf16").keep("grad/*").perturb("grad/*", 0.05).scale("grad/*", 1.015)
    diff(reference, run).undecided("give `diff --truth`")
    diff(reference, run, truth=simulate("", "bf16", seed=1).keep("grad/*")).undecided("repeat it in a higher precision")


def test_a_missing_reference_is_not_answered_with_a_weaker_check():
    crashed = simulate().set(unrecorded={"code": "run_failed", "text": "the reference crashed"})
    result = diff(crashed, simulate("ddp=2"))
    result.undecided("Give `check --reference` a command")
    assert "--no-reference" not in result.reason and "pass" not in result.reason


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_a_report_on_standard_output_has_it_alone(tmp_path, name):
    done = program("inspect", simulate("ddp=2").write(tmp_path / "job"), "--verbose", "--json", name)
    assert "--verbose" not in json.loads(done.stdout)["command"]
    done = program("watch", "--json", name, "--", "echo", "the job's own line", cwd=tmp_path)
    assert json.loads(done.stdout)["verdict"] == "inconclusive" and "the job's own line" in done.stderr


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
