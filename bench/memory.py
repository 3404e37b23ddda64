"""The engine's peak memory: as the steps grow, and on models of real sizes."""

import json
import os
import re
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from timing import PROGRAM, ROOT, measure, row

GIB = 2**30
QWEN_HALF_BILLION = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
}


def fetch(model: str) -> str:
    snapshot_download(model, allow_patterns=["*.json", "model.safetensors", "merges.txt"])
    return model


def passes_within(gib: int, work: str, *arguments: object) -> None:
    done = measure(PROGRAM, "run", *arguments, "--json", "-")
    report = json.loads(done.output)
    nearest = max(item["error"] / item["bound"] for run in report["runs"] for item in run["tensors"] if item["bound"])
    power = max(run["power"]["overall"] for run in report["runs"])
    figures = f"{len(report['runs'])} passed in {done.seconds:.0f} s and {done.peak_bytes / GIB:.1f} GiB"
    row(
        work,
        f"{figures}; at most {nearest:.0%} of a bound; catches {power:.1e} overall",
        f"{gib} GiB",
        done.peak_bytes <= gib * GIB,
    )


def many_steps(folder: Path) -> None:
    """Whole captures of a small model, and sketches of one that is a hundred times its size."""
    small = {"family": "llama", "dim": 72, "layers": 4}
    large = {"family": "llama", "dim": 512, "layers": 8, "ffn": 1376, "vocab": 1024}
    for name, model, flags in (("1 MB", small, []), ("100 MB, sketched", large, ["--sketch"])):
        peaks = {}
        for steps in (2, 20):
            scenario = {"model": model, "train": {"steps": steps}, "layouts": ["ddp=4"], "precisions": ["fp32"]}
            (folder / "scenario.json").write_text(json.dumps(scenario))
            peaks[steps] = measure(PROGRAM, "run", folder / "scenario.json", *flags).peak_bytes / 2**20
        figures = f"{peaks[2]:.0f} MiB for 2 steps, {peaks[20]:.0f} for 20; {peaks[20] / peaks[2]:.2f}x"
        row(f"a model of {name}", figures, "1.3x", peaks[20] <= 1.3 * peaks[2])


def distilgpt2(_: Path) -> None:
    layouts = ("--layout", "ddp=2", "--layout", "fsdp=2", "--layout", "tp=2,sp")
    passes_within(5, "distilgpt2 in fp32", fetch("distilbert/distilgpt2"), "--precision", "fp32", *layouts)


def by_process(_: Path) -> None:
    """Each process starts the program and prints its peak."""
    watch = (
        "import os, resource, subprocess, sys; code = subprocess.call(sys.argv[1:], close_fds=False); "
        "print('peak', os.environ['OMPI_COMM_WORLD_RANK'], resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); "
        "sys.exit(code)"
    )
    launcher = ["mpirun", "--oversubscribe", "-n", 4, *(["--allow-run-as-root"] if os.geteuid() == 0 else [])]
    run = [PROGRAM, "run", fetch("distilbert/distilgpt2"), "--precision", "fp32", "--layout", "fsdp=4"]
    peaks = sorted(re.findall(r"peak (\d) (\d+)", measure(*launcher, sys.executable, "-c", watch, *run).output))
    row("distilgpt2 under fsdp=4, by process", ", ".join(f"{int(kib) / 2**20:.1f}" for _, kib in peaks) + " GiB")


def half_billion(folder: Path) -> None:
    config = folder / "config.json"
    config.write_text(json.dumps(QWEN_HALF_BILLION))
    passes_within(16, "Qwen2.5-0.5B's sizes under fsdp=4 in bf16", config, "--layout", "fsdp=4", "--precision", "bf16")


def pretrained(folder: Path) -> None:
    """Every default layout that the model allows, on a page of the manual."""
    model, ids = fetch("HuggingFaceTB/SmolLM2-135M"), folder / "ids.json"
    measure(sys.executable, "-m", "gradparity.tokens", model, ROOT / "docs" / "guide.md", ids)
    passes_within(12, f"{model} in fp32 and bf16", model, "--data", ids, "--precision", "fp32", "--precision", "bf16")
