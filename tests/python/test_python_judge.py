"""`diff`, `assert_parity` and the command, which all hand over to the C++ program."""

import math

import gradparity
import pytest
import toy
from gradparity.judge.report import parse_report
from launch import python

KEY = "grad/head.weight"


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captures")
    for name, factor in (("right", 1), ("-again", 1), ("doubled", 2), ("nan", math.nan)):
        model = toy.Model()
        with gradparity.record(folder / name, model, include="grad/*"):
            toy.token_loss(model(toy.batch(0)[0]), toy.batch(0)[1]).backward()
            model.head.weight.grad *= factor
    return folder


def test_a_pass_states_its_power(captures, monkeypatch):
    monkeypatch.chdir(captures)
    report = gradparity.assert_parity("right", "-again", repeat="-again")
    (run,) = report.runs
    assert report and report.cause is None
    assert 0 < run.power.overall < 1e-2 and run.power.weakest_tensor.startswith("grad/")
    assert "gradients" in run.checked and "update" in run.unchecked


def test_the_further_powers_are_optional():
    def parsed(**further):
        run = {"verdict": "pass", "power": {"overall": 0.1, "scale": 0.2, "weakest": 0.3, **further}}
        return parse_report({"verdict": "pass", "runs": [run]}, "").runs[0].power

    assert parsed() == gradparity.Power(0.1, 0.2, 0.3, "", None, None, None)
    assert parsed(rank=0.4, clip_norm="inf", update=None) == gradparity.Power(0.1, 0.2, 0.3, "", 0.4, math.inf, None)


def test_a_failure_is_typed_and_fails_a_test_with_the_findings(captures):
    with pytest.raises(AssertionError, match=r"wrong_scale[\s\S]*head\.weight") as raised:
        gradparity.assert_parity(captures / "right", captures / "doubled")
    report = raised.value.report
    finding = report.findings[0]
    assert not report and (finding.cause, finding.tensors, finding.factor) == ("wrong_scale", [KEY], pytest.approx(2))
    differing = {t.key: t.error for t in report.runs[0].tensors if not t.ok}
    assert differing == pytest.approx({KEY: 1, "balance/head.weight": 1})


def test_an_error_that_is_not_a_number_is_still_a_float(captures):
    report = gradparity.diff(captures / "right", captures / "nan")
    assert report.cause == "non_finite"
    assert [math.isfinite(t.error) for t in report.runs[0].tensors if t.key == KEY] == [False]


def test_overrides_reach_the_judge(captures):
    pair = captures / "right", captures / "doubled"
    assert gradparity.diff(*pair, ignore=KEY).passed
    assert gradparity.diff(*pair, bounds={"grad/head.*": 1.5}).passed
    with pytest.raises(gradparity.InputError, match="nothing"):
        gradparity.diff(*pair, ignore=["nothing"])


def test_no_verdict_is_no_parity(captures, tmp_path):
    model = toy.Model()
    with gradparity.record(tmp_path, model, start=1):
        toy.train(model, toy.adamw(model))
    with pytest.raises(gradparity.ParityError) as raised:
        gradparity.assert_parity(captures / "right", tmp_path)
    assert raised.value.report.verdict == "inconclusive"


def test_the_command_and_the_judge_need_no_pytorch(captures):
    code = "import sys, gradparity; gradparity.assert_parity(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    assert python("-c", code, captures / "right", captures / "right").returncode == 0
    done = python("-m", "gradparity", "diff", captures / "right", captures / "doubled")
    assert done.returncode == 1 and "wrong_scale" in done.stdout
    done = python("-m", "gradparity", "--version", GRADPARITY_PROGRAM=str(captures / "missing"))
    assert done.returncode == 2 and "GRADPARITY_PROGRAM" in done.stderr and "Traceback" not in done.stderr
