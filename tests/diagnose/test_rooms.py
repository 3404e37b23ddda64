"""The judge's parts keep to their own jobs."""

import re
from pathlib import Path

import pytest

HARNESS = Path(__file__).resolve().parents[2] / "harness"


def sources(folder):
    found = sorted(path for path in (HARNESS / folder).rglob("*") if path.suffix in (".h", ".cpp"))
    assert found
    return found


def test_every_rule_has_a_row():
    rows = set(re.findall(r"rules::(\w+)", (HARNESS / "diagnose/decision/order.cpp").read_text()))
    assert rows == {path.stem for path in (HARNESS / "diagnose/rules").glob("*.cpp")}


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("diagnose/rules", r"\b(Block|Field|TensorView|stored_tensor|whole_tensor)\b|diagnose/decision"),
        ("diagnose/evidence", r"diagnose/(rules|decision)"),
        ("noise", r"harness/(compare|diagnose)"),
        ("diagnose", r'"(param|grad|clipped|updated|activation|buffer)/?"|"input/"'),
    ],
)
def test_a_part_does_not_reach_past_its_interface(folder, forbidden):
    assert [path.name for path in sources(folder) if re.search(forbidden, path.read_text())] == []


def test_nothing_uses_the_forwarding_headers():
    compat = HARNESS.parent / "compat"
    released = [f'"{path.relative_to(compat)}"' for path in (compat / "harness").rglob("*.h")]
    assert released and [path.name for path in sources("") if any(name in path.read_text() for name in released)] == []
