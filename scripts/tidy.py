"""Runs clang-tidy on every file that the build compiles: python scripts/tidy.py BUILD"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def tidy(build: Path, source: Path) -> bool:
    done = subprocess.run(["clang-tidy", "--quiet", "-p", build, source], capture_output=True, text=True)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    compiled = {Path(entry["file"]) for entry in json.loads((build / "compile_commands.json").read_text())}
    sources = sorted(path for path in compiled if path.is_relative_to(ROOT) and not path.is_relative_to(build))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(lambda source: tidy(build, source), sources))
    print(f"clang-tidy: {clean} of {len(sources)} files are clean")
    return 0 if sources and clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main())
