"""Reports of real runs: the examples in reports/, and what a report promises to whoever gets it."""

import json
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest

ROOT = Path(__file__).parents[2]
REPORTS = ROOT / "reports"
SCHEMA = json.loads((REPORTS / "report.schema.json").read_text())
STALE = "out of date: run reports/regenerate"
UNSTEADY = ("versions", "weakest_tensor", "ok", "rank_errors")


def steady(value):
    """Without what differs between machines: versions, and measured numbers with whatever is chosen by them."""
    if isinstance(value, dict):
        return {key: steady(member) for key, member in value.items() if key not in UNSTEADY}
    if isinstance(value, list):
        return [steady(member) for member in value]
    if isinstance(value, str):
        return re.sub(r"\d+\.\d+(e-?\d+)?", "#", value)
    return value if isinstance(value, bool) else "#"


def test_the_example_is_what_a_run_writes_today(tmp_path):
    subprocess.run([REPORTS / "regenerate", tmp_path], check=True)
    fresh, stored = (json.loads((folder / "example.json").read_text()) for folder in (tmp_path, REPORTS))
    assert fresh["scenario"] == stored["scenario"], STALE
    assert steady(fresh) == steady(stored), STALE
    jsonschema.validate(stored, SCHEMA)


@pytest.mark.parametrize(
    ("suffix", "flag"), [("txt", ""), ("html", "--html"), ("md", "--markdown"), ("xml", "--junit")]
)
def test_the_other_examples_render_it(gradparity, suffix, flag):
    rendered = gradparity("report", REPORTS / "example.json", *([flag, "-"] if flag else []), code=1).stdout
    current = rendered == (REPORTS / f"example.{suffix}").read_text()
    assert current, STALE


def test_the_quickstart_report_is_small_names_nobody_and_repeats(gradparity, tmp_path, monkeypatch):
    home = tmp_path / "ada"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    (home / "quick start.json").write_text((ROOT / "scenarios" / "quickstart.json").read_text())
    gradparity("run", home / "quick start.json", "--json", home / "report.json", code=0)
    text = (home / "report.json").read_text()
    assert len(text) < 1_000_000
    assert str(home) not in text
    report = json.loads(text)
    assert report["command"] == """gradparity run "$HOME"'/quick start.json'"""
    jsonschema.validate(report, SCHEMA)
    last = report["runs"][-1]
    flags = ["--layout", last["layout"], "--precision", last["precision"], "--json", "-"]
    assert json.loads(gradparity("run", home / "report.json", *flags, code=0).stdout)["runs"] == [last]
