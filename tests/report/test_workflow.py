"""The list of scenarios from which the GitHub workflow makes its jobs."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / ".github" / "list_scenarios.py"


def test_each_scenario_gets_the_ranks_of_its_largest_layout(tmp_path):
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases" / "wide.json").write_text('{"layouts": ["single", // 9\n "fsdp=3, tp=2,sp", "ddp=4"]}')
    (tmp_path / "plain.json").write_text('{"seed": 7}')
    (tmp_path / "scenario.schema.json").write_text("{}")
    line = subprocess.check_output([sys.executable, SCRIPT, "."], cwd=tmp_path, text=True)
    assert json.loads(line.removeprefix("scenarios=")) == [
        {"name": "cases-wide", "path": "cases/wide.json", "ranks": 6},
        {"name": "plain", "path": "plain.json", "ranks": 4},
    ]
