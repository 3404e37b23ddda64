"""The published schema takes every scenario that we ship, and refuses what the program does."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

ROOT = Path(__file__).resolve().parents[2]
SCHEMA = ROOT / "scenarios" / "scenario.schema.json"
VALIDATOR = Draft202012Validator(json.loads(SCHEMA.read_text()))
SCENARIOS = sorted({*SCHEMA.parent.rglob("*.json"), Path(__file__).with_name("format1.json")} - {SCHEMA})


def test_the_schema_is_well_formed():
    Draft202012Validator.check_schema(VALIDATOR.schema)


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_a_shipped_scenario_is_valid(path):
    VALIDATOR.validate(json.loads(path.read_text()))


@pytest.mark.parametrize(
    "members",
    [
        {"model": {"family": "llama", "layer": 2}},
        {"model": {"family": "dit", "vocab": 7}},
        {"layouts": ["xp=2"]},
        {"precisions": []},
        {"train": {"optimizer": {"name": "adamw", "momentum": 0.9}}},
        {"trian": {}},
    ],
    ids=json.dumps,
)
def test_a_mistake_is_invalid(members):
    assert not VALIDATOR.is_valid({"model": {"family": "llama"}, **members})
