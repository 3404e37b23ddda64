"""The engine's speed beside stock PyTorch's, and its growth with the ranks."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from timing import PROGRAM, ROOT, measure, median_seconds, row

QUICKSTART = json.loads((ROOT / "scenarios" / "quickstart.json").read_text())
STOCK = (sys.executable, "-B", ROOT / "bench" / "stock.py")


def write(folder: Path, **changes: Any) -> Path:
    path = folder / "scenario.json"
    path.write_text(json.dumps(QUICKSTART | changes))
    return path


def quickstart(folder: Path) -> None:
    path = write(folder, precisions=["bf16"], layouts=QUICKSTART["layouts"][1:])
    ours, theirs = median_seconds(PROGRAM, "run", path), measure(*STOCK, "parity", path, 4).seconds
    row(
        "six layouts in bf16", f"{ours:.2f} s; PyTorch {theirs:.1f} s; {theirs / ours:.1f}x", "20x", theirs >= 20 * ours
    )
    start = median_seconds(PROGRAM, "faults")
    row("  of which start-up", f"{start:.2f} s; 30x would leave {theirs / 30 - start:.2f} s for the rest")


def warm_step(folder: Path) -> None:
    model = {
        "family": "llama",
        "dim": 640,
        "layers": 8,
        "heads": 10,
        "kv_heads": 10,
        "ffn": 1728,
        "vocab": 8192,
        "qk_norm": True,
    }
    launcher = ["mpirun", "--oversubscribe", "-n", 2, *(["--allow-run-as-root"] if os.geteuid() == 0 else [])]
    for layout in ("ddp=2", "fsdp=2", "tp=2"):
        path = write(
            folder,
            model=model,
            data={"batch": 4, "sequence": 64},
            train=QUICKSTART["train"] | {"steps": 7},
            sharding={"bucket_bytes": 25 * 2**20},
            precisions=["fp32"],
            layouts=[layout],
        )
        ours = float(measure(*launcher, PROGRAM.parents[1] / "bench" / "bench_step", path).output)
        theirs = float(measure(*STOCK, "step", path, 2).output)
        row(
            f"50M parameters, {layout}",
            f"{ours:.2f} s; PyTorch {theirs:.2f} s; {theirs / ours:.2f}x",
            "no slower",
            ours <= theirs,
        )


def many_ranks(folder: Path) -> None:
    for ranks, layout in ((16, "ddp=2,fsdp=2,tp=4,sp"), (64, "ddp=4,fsdp=4,tp=4,sp"), (256, "ddp=4,fsdp=16,tp=4,sp")):
        size = {"data": {"batch": 64, "sequence": 32}, "precisions": ["bf16"], "layouts": [layout]}
        correct = measure(PROGRAM, "run", write(folder, **size))
        fault = {"name": "scaled_gradient", "ranks": [ranks - 3]}
        faulty = measure(PROGRAM, "run", write(folder, **size, faults=[fault]), "--json", "-", codes=(1,))
        found = json.loads(faulty.output)["runs"][0]["findings"][0]
        figures = f"passes in {correct.seconds:.1f} s and {correct.peak_bytes / 2**20:.0f} MiB; "
        figures += f"a fault on rank {ranks - 3} is {found['cause']} on rank {found.get('rank')}"
        row(f"{ranks} ranks", figures, "named", (found["cause"], found.get("rank")) == ("wrong_scale", ranks - 3))
