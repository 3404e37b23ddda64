"""Bisects the example of every fault, and prints the times and sizes: catalogue.py [FAULT]...

Each smallest case must fail with the fault's cause, and pass once the fault is taken out. Exits 1 if one does not.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = os.environ.get("GRADPARITY_PROGRAM", str(Path(__file__).resolve().parents[2] / "build/bin/gradparity"))
SIZES = ["ranks", "layers", "steps", "rows", "features", "parameters"]


def gradparity(*arguments):
    return subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True)


def faults():
    return json.loads(gradparity("faults", "--json").stdout)


def shrink(fault, folder):
    """The bisection with its `seconds`, and in `problems` what is wrong with the case that it wrote."""
    example, smallest, twin = (folder / f"{name}.json" for name in ("example", "smallest", "twin"))
    example.write_text(json.dumps(fault["example"]))
    start = time.monotonic()
    done = gradparity("bisect", example, "--out", smallest, "--json", "-")
    seconds = time.monotonic() - start
    if done.returncode != 1:
        return {"problems": [f"bisect exited {done.returncode}: {done.stderr[-300:]}"]}
    found = json.loads(done.stdout)["bisection"]
    case = json.loads(smallest.read_text())
    twin.write_text(json.dumps(case | {"faults": []}))
    checks = {
        "the search did not finish": found["complete"],
        "the case expects another cause": case["expect"]["cause"] == fault["cause"],
        "the case does not fail as expected": gradparity("run", smallest, "--expect").returncode == 0,
        "the case does not pass without the fault": gradparity("run", twin).returncode == 0,
    }
    return found | {"seconds": seconds, "problems": [problem for problem, held in checks.items() if not held]}


def main():
    results = []
    for fault in faults():
        if sys.argv[1:] and fault["name"] not in sys.argv[1:]:
            continue
        with tempfile.TemporaryDirectory() as folder:
            found = shrink(fault, Path(folder))
        results.append(found)
        if "after" in found:
            size = " ".join(str(found["after"][name]) for name in SIZES)
            print(f"{fault['name']:28} {found['seconds']:5.1f} s  {size:18} {found.get('kind')}: {found['needs']}")
        for problem in found["problems"]:
            print(f"{fault['name']:28} WRONG: {problem}")
    good = [found for found in results if not found["problems"]]
    print(f"{len(good)} of {len(results)} faults have a smallest case")
    if good:
        times = [found["seconds"] for found in good]
        print(f"seconds: median {statistics.median(times):.1f}, most {max(times):.1f}")
        print(f"reruns: median {statistics.median(len(found['trials']) for found in good):g}")
        for when in ("before", "after"):
            medians = (f"{statistics.median(found[when][name] for found in good):g} {name}" for name in SIZES)
            print(f"median {when}: {', '.join(medians)}")
    return 0 if good and len(good) == len(results) else 1


if __name__ == "__main__":
    sys.exit(main())
