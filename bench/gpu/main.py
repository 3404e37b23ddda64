"""The checks of scripts/gpu-check, which builds the program. Without a GPU the CPU stands in, and the exit is 3."""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from host import ROOT, Host, Result

sys.path.insert(0, str(ROOT / "python"))
import engine_parts
import launcher_parts
import recorder_parts
import sketch_parts

PARTS: dict[str, Callable[[Host, Path], Iterator[Result]]] = {
    "engine": engine_parts.threads,
    "mpi": engine_parts.mpi,
    "nccl": engine_parts.nccl,
    "selftest": engine_parts.selftest,
    "random": engine_parts.random_scenarios,
    "recorder": recorder_parts.layouts,
    "check": launcher_parts.check,
    "noise": recorder_parts.noise,
    "sketches": sketch_parts.sketches,
}
NEED_TRANSFORMERS = {"recorder", "check", "noise", "sketches"}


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
    if (needy := NEED_TRANSFORMERS.intersection(arguments.only)) and not importlib.util.find_spec("transformers"):
        parser.error(
            f"{sys.executable} has no transformers; install it, or use --only without {', '.join(sorted(needy))}"
        )
    return arguments


def results_of(name: str, host: Host) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(prefix="gradparity-") as scratch:
        try:
            yield from PARTS[name](host, Path(scratch))
        except Exception:  # the other parts may still work
            yield Result(f"the part {name}", "failed", traceback.format_exc())


def run_parts(names: list[str], host: Host, target: Path, facts: dict[str, Any]) -> int:
    parts: dict[str, Any] = {name: {"checks": []} for name in names}

    def save(status: str) -> None:
        target.write_text(json.dumps({"status": status, **facts, "parts": parts}, indent=1) + "\n")

    save("unfinished")
    for name, part in parts.items():
        start = time.monotonic()
        for result in results_of(name, host):
            print(result, flush=True)
            part["checks"].append(vars(result))
            part["seconds"] = round(time.monotonic() - start, 1)
            save("unfinished")  # so that a run that is stopped keeps them
    statuses = {check["status"] for part in parts.values() for check in part["checks"]}
    status = "failed" if "failed" in statuses else "ok" if statuses == {"ok"} and host.gpus else "not run"
    save(status)
    print(f"the results are in {target}")
    if not host.gpus:
        print("there is no GPU, so no GPU check has run")
    elif "not run" in statuses:
        print("some checks could not run here; --only leaves their parts out")
    return {"ok": 0, "failed": 1, "not run": 3}[status]


def main() -> int:
    arguments = parse_arguments()
    if arguments.dry_run:
        return 0
    host = Host.here(arguments.program)
    target = arguments.json or arguments.program.parents[1] / "gpu-check.json"
    return run_parts(arguments.only, host, target, {"host": host.describe(), "build_seconds": arguments.build_seconds})


if __name__ == "__main__":
    sys.exit(main())
