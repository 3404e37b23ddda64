"""The checks of scripts/gpu-check, which builds the program. Without a GPU the CPU stands in, and the exit is 3."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from host import ROOT, Host, Result

sys.path.insert(0, str(ROOT / "python"))
import engine_parts
import launcher_parts
import recorder_parts
import sketch_parts

PARTS: dict[str, Callable[[Host, Path], Iterator[Result]]] = {
    "engine": engine_parts.backends,
    "nccl": engine_parts.nccl,
    "selftest": engine_parts.selftest,
    "random": engine_parts.random_scenarios,
    "recorder": recorder_parts.layouts,
    "check": launcher_parts.check,
    "noise": recorder_parts.noise,
    "sketches": sketch_parts.sketches,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check")
    parser.add_argument("--program", type=Path, required=True)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(PARTS))
    parser.add_argument("--build-seconds", type=float)
    parser.add_argument("--dry-run", action="store_true", help="only check the arguments")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.only if name not in PARTS]:
        parser.error(f"--only: there is no part {unknown[0]!r}; give any of {', '.join(PARTS)}")
    if arguments.json and (arguments.json.is_dir() or not os.access(arguments.json.parent, os.W_OK)):
        parser.error(f"--json: {arguments.json} cannot be written; name a file in a folder that exists")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    if arguments.dry_run:
        return 0
    host = Host.here(arguments.program)
    target = arguments.json or arguments.program.parents[1] / "gpu-check.json"
    results: dict = {"host": host.describe(), "build_seconds": arguments.build_seconds, "parts": {}}
    failed = False
    for name in arguments.only:
        start, part = time.monotonic(), {"checks": []}
        results["parts"][name] = part
        with tempfile.TemporaryDirectory(prefix="gradparity-") as scratch:
            for result in PARTS[name](host, Path(scratch)):
                print(result, flush=True)
                failed |= result.status == "failed"
                part["checks"].append(vars(result))
                part["seconds"] = round(time.monotonic() - start, 1)
                target.write_text(json.dumps(results, indent=1) + "\n")  # so that a run that is stopped keeps them
    print(f"the results are in {target}" + ("" if host.gpus else "\nthere is no GPU, so no GPU check has run"))
    return 1 if failed else 0 if host.gpus else 3


if __name__ == "__main__":
    sys.exit(main())
