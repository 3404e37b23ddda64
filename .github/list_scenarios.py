"""Prints the workflow's matrix: each scenario under a folder, with the processes that its largest layout needs."""

import json
import math
import re
import sys
from pathlib import Path

DEFAULT_RANKS = 4  # of the layouts that run where a scenario names none


def ranks_of(scenario: str) -> int:
    # A scenario may have comments, so it is searched, not parsed.
    listed = re.search(r'"layouts"\s*:\s*(\[[^\]]*|"[^"]*")', scenario)
    layouts = re.findall(r'"([^"]*)"', listed[1]) if listed else []
    return max((math.prod(map(int, re.findall(r"\d+", layout))) for layout in layouts), default=DEFAULT_RANKS)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    jobs = [
        {
            "name": "-".join(path.relative_to(folder).with_suffix("").parts),
            "path": str(path),
            "ranks": ranks_of(path.read_text()),
        }
        for path in sorted(folder.rglob("*.json"))
        if not path.name.endswith("schema.json")
    ]
    print(f"scenarios={json.dumps(jobs)}")
