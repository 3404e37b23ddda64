"""Writes the inputs that the fuzzers start from: python -m fuzz.seeds FOLDER, from tests/."""

import json
import sys
from pathlib import Path

from capture.specified import sketched, with_contributions
from diagnose.synthetic import call, container, simulate

ROOT = Path(__file__).parents[2]
SHAPES = {"head.weight": (7, 4), "block.norm.weight": (3,)}


def captures():
    """Few keys each, since the fuzzer's speed is that of the JSON parser."""
    groups = [
        "grad/*",
        "param/*|grad/*|updated/*|buffer/*",
        "grad*|clipped/*",
        "grad/h*|*loss|*tokens",
        "input/*|act*/head|grad/h*",
    ]
    trace = [call("reduce_scatter", ["flat"], keys=["grad/head.weight"]), call(axes=["tp"], dtype="bf16")]
    for kept in groups:
        for layout, precision in (("flat=2", "fp32"), ("tp=2", "bf16"), ("ddp=2", "bf16")):
            reference = simulate("", "fp64" if layout == "ddp=2" else precision, shapes=SHAPES)
            candidate = simulate(layout, precision, shapes=SHAPES, accumulation=2).set(collectives=trace[:1])
            if kept == groups[0]:
                candidate.set(collectives=trace).scale("grad/*", 2, ranks=[1])
            files = reference.keep(kept).files + candidate.keep(kept).files
            yield b"--next--".join(container(*file.parts()) for file in files)
    shapes = {"head.weight": (29, 24), "block.norm.weight": (3,)}
    for layout in ("flat=2", "ddp=2", "tp=2"):
        for kept in ("grad/*", "grad/h*|param/h*|updated/h*"):
            candidate = simulate(layout, shapes=shapes).set(collectives=trace[:1] if "flat" in layout else [])
            candidate = with_contributions(candidate).scale("grad/h*", 2, ranks=[1] if kept == "grad/*" else [0, 1])
            files = simulate(shapes=shapes).keep(kept).files + sketched(candidate).keep(kept).files
            yield b"--next--".join(container(*file.parts()) for file in files)


def scenarios():
    for path in [*sorted(ROOT.glob("scenarios/*.json")), ROOT / "tests/scenario/format1.json"]:
        if "schema" not in path.name:
            yield json.dumps(json.loads(path.read_text())).encode()


if __name__ == "__main__":
    layouts = [b"single", b"ddp=2,fsdp=2,tp=4,sp", b" TP = 8 "]
    for target, inputs in (("capture", captures()), ("scenario", scenarios()), ("layout", layouts)):
        folder = Path(sys.argv[1], target)
        folder.mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(inputs):
            (folder / f"seed{number}").write_bytes(data)
