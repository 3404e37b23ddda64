"""Python reads precisions and patterns as the judge does."""

import re
import subprocess

import gradparity
import pytest
import torch
import toy
from gradparity.capture.patterns import Patterns
from gradparity.capture.precision import check_precision
from gradparity.program import find_program
from launch import ROOT


def test_every_float_spelling_of_the_judge_is_known():
    sources = "".join(path.read_text() for path in (ROOT / "harness" / "core").glob("dtype.*"))
    rows = re.findall(r'\{"(\w+)", "(\w+)", "(\w+)", \d, \d+, \d+\}', sources)
    assert len(rows) >= 6
    for short, stored, long in rows:
        for spelling in (short, stored, long, f"torch.{long}", getattr(torch, long)):
            assert check_precision({"accumulate": spelling}) == {"accumulate": short}


@pytest.mark.parametrize(
    ("overrides", "written"),
    [
        ({"head": "float32"}, {"head": {"compute": "fp32"}}),
        ({"head": {"master": torch.float32, "reduce": None}}, {"head": {"master": "fp32"}}),
        ([{"module": "head", "compute": "F32"}], [{"module": "head", "compute": "fp32"}]),
        ([{"modules": ["head", "e*"], "reduce": "fp32"}], [{"module": m, "reduce": "fp32"} for m in ("head", "e*")]),
        ([{"pattern": "head"}], [{"module": "head"}]),
    ],
)
def test_the_judge_reads_what_was_declared(tmp_path, overrides, written):
    model = toy.Model()
    with gradparity.record(tmp_path, model, precision={"float8": True, "accumulate": "F32", "overrides": overrides}):
        toy.loss_of(model).backward()
    precision = toy.read(tmp_path).header["precision"]
    assert (precision["float8"], precision["accumulate"], precision["overrides"]) == (True, "fp32", written)
    shown = subprocess.run([find_program(), "inspect", "--verbose", tmp_path], capture_output=True, text=True).stdout
    assert f"accumulate fp32, float8, {len(written)} override" in shown


@pytest.mark.parametrize(
    "declared",
    ["bf16", {"compute": "int8"}, {"overrides": "fp32"}, {"overrides": ["head"]}, {"overrides": {"head": 32}}],
)
def test_what_the_judge_would_refuse_is_refused(declared):
    with pytest.raises(gradparity.InputError, match="precision"):
        check_precision(declared)


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [("a[0]", "a[0]", "a0"), ("[!a]*", "[!a]/b", "b"), ("a[", "a[", "a"), ("a.?", "a.\n", "a.12"), ("A*", "A", "a")],
)
def test_only_the_star_and_the_question_mark_are_special(pattern, matching, other):
    assert Patterns("include", pattern).match(matching) and not Patterns("include", pattern).match(other)
