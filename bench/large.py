"""Sketched captures at the sizes of real jobs."""

import json
import os
import resource
import shutil
import sys
from pathlib import Path

import synthetic
from timing import PROGRAM, Measured, measure, row

GIB = 2**30
HEAP = {resource.RLIMIT_DATA: 2 * GIB}
RANKS, SECONDS = 256, 60
OTHER = os.environ.get("GRADPARITY_OTHER_PROGRAM")  # another build, to time on the same captures


def judge(folder: Path, layers: int, ranks: int, doubled: int | None) -> dict[str, Measured]:
    """`inspect`, and `diff` against one device. Both must pass, or name the rank that doubled its gradients."""
    shapes = synthetic.llama_70b(layers)
    reference, candidate = synthetic.write_step(folder / "one", shapes, 1), folder / "many"
    synthetic.write_step(candidate, shapes, ranks, doubled)
    found = {}
    for command in (["inspect", "--brief", candidate], ["diff", reference, candidate]):
        done = measure(PROGRAM, *command, "--json", "-", codes=(int(doubled is not None),), limits=HEAP)
        named = [(finding["cause"], finding.get("rank")) for finding in json.loads(done.output)["runs"][0]["findings"]]
        if named != ([] if doubled is None else [("wrong_scale", doubled)]):
            raise RuntimeError(f"{command[0]} named {named}")
        found[str(command[0])] = done
        if OTHER:
            before = measure(OTHER, *command, codes=(0, 1), limits=HEAP).seconds
            row(
                f"{command[0]}, {layers} layers on {ranks} ranks",
                f"{before / done.seconds:.1f} times as fast as {OTHER}",
            )
    for capture in (reference, candidate):
        shutil.rmtree(capture)
    return found


def llama_70b(folder: Path) -> None:
    full = judge(folder, synthetic.LAYERS, RANKS, 137)
    others = {
        "a quarter of the ranks": judge(folder, synthetic.LAYERS, RANKS // 4, 37),
        "a quarter of the layers": judge(folder, synthetic.LAYERS // 4, RANKS, 137),
        "an eighth of both, with no fault": judge(folder, synthetic.LAYERS // 8, RANKS // 8, None),
    }
    for command, done in full.items():
        figures = f"{done.seconds:.1f} s with the heap limited to 2 GiB, and the rank named"
        row(f"{command}, Llama-3-70B on {RANKS} ranks", figures, f"{SECONDS} s", done.seconds < SECONDS)
        for name, other in others.items():
            row(f"  {name}", f"{other[command].seconds:.1f} s, {other[command].seconds / done.seconds:.2f} times that")


def real_step(folder: Path) -> None:
    script, capture = Path(__file__).with_name("half_billion.py"), folder / "capture"
    # Left to adapt its threshold, malloc keeps freed tensors, and two equal runs peak hundreds of MiB apart.
    command = ("env", f"MALLOC_MMAP_THRESHOLD_={128 << 10}", sys.executable, "-B", script)
    plain, recorded = (json.loads(measure(*command, *more).output) for more in ([], [capture]))
    judged = measure(PROGRAM, "inspect", "--brief", capture, "--json", "-")
    size, peak = sum(path.stat().st_size for path in capture.iterdir()), sum(recorded["peaks"])
    power = json.loads(judged.output)["runs"][0]["power"]["balance"]
    work = f"{recorded['parameters'] / 1e6:.0f}M parameters under FSDP2"
    row(
        work,
        f"{peak / GIB:.1f} GiB on all ranks, {sum(plain['peaks']) / GIB:.1f} unrecorded",
        "20 GiB",
        peak < 20 * GIB,
    )
    row(
        "  the step", f"{recorded['seconds']:.1f} s, {plain['seconds']:.1f} unrecorded; {size / 2**20:.1f} MiB captured"
    )
    row(
        "  inspect", f"{judged.seconds:.2f} s, {judged.peak_bytes / 2**20:.0f} MiB; catches {power:.1e} in any gradient"
    )
    extra = max(a - b for a, b in zip(recorded["peaks"], plain["peaks"], strict=True)) / 2**20
    row("  the recorder's own memory", f"{extra:.0f} MiB on a rank", "64 MiB", extra <= 64)
