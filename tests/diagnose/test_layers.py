"""Includes point one way, as docs/architecture.md says, and every rule is asked."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def includes_in(folder):
    paths = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp")]
    assert paths
    return [(path.name, name) for path in paths for name in re.findall(r'#include "(.*)"', path.read_text())]


def test_a_folder_includes_only_those_above_it_in_the_manual():
    folders = re.findall(r"^\| `(harness/\w+|reference)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert sorted(folders) == sorted(["reference", *(f"harness/{path.name}" for path in (ROOT / "harness").iterdir())])
    for place, folder in enumerate(folders):
        later = tuple(f"{other}/" for other in folders[place + 1 :])
        assert [found for found in includes_in(folder) if found[1].startswith(later)] == []


@pytest.mark.parametrize(
    ("part", "forbidden"),
    [
        ("evidence", "diagnose/rules diagnose/decision"),
        # Rules reach values only through compare::Tensor, so that they work on sketches too.
        ("rules", "diagnose/decision capture/view.h capture/field.h"),
    ],
)
def test_a_part_of_the_judge_does_not_reach_past_its_interface(part, forbidden):
    banned = tuple(f"harness/{name}" for name in forbidden.split())
    assert [found for found in includes_in(f"harness/diagnose/{part}") if found[1].startswith(banned)] == []


def test_every_rule_has_a_row():
    rules, table = ROOT / "harness/diagnose/rules", (ROOT / "harness/diagnose/decision/order.cpp").read_text()
    headers = (rules / "rule.h").read_text() + (rules / "balance/rules.h").read_text()
    declared = [
        set(re.findall(r"\w+", names)) for names in re.findall(r"^Rule (.*?);", headers, re.MULTILINE | re.DOTALL)
    ]
    assert declared == [set(re.findall(rf"\b{prefix}::(\w+)[,}}]", table)) for prefix in ("rules", "own", "sum")]
