"""The cost of a recorded distilgpt2 step, as a ratio to the plain step in the same run.

python bench/recorder.py [--rows 4] [--length 128] [--rounds 7] [--folder DIR]
"""

import argparse
import contextlib
import io
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))
import gradparity

MODEL = "distilbert/distilgpt2"
VARIANTS = {
    "plain step": None,
    "sketches": {"sketch": True},
    "sketches, block outputs": {"sketch": True, "activations": "transformer.h.?"},
    "gradients only": {"include": "grad/*"},
    "full capture": {},
    "full, with block outputs": {"activations": "transformer.h.?"},
}


def timed_step(model, optimizer, tokens, folder, options):
    """From before `record` until the file is published. Returns the seconds, the CPU's seconds, and the bytes."""
    start, cpu_start = time.perf_counter(), time.process_time()
    recording = contextlib.nullcontext() if options is None else gradparity.record(folder, model, optimizer, **options)
    with contextlib.redirect_stderr(io.StringIO()), recording:
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    size = sum(path.stat().st_size for path in folder.glob("*"))
    shutil.rmtree(folder, ignore_errors=True)
    return seconds, cpu, size


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="the disk to write to; by default the temporary folder")
    arguments = parser.parse_args()
    if min(arguments.rows, arguments.rounds, arguments.length - 1) < 1:
        parser.error("give at least 1 row, 2 tokens and 1 round")

    model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False).eval()  # without dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    shape = (arguments.rows, arguments.length)
    tokens = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        folder = Path(scratch, "capture")
        timed_step(model, optimizer, tokens, folder, VARIANTS["gradients only"])  # imports, and the optimizer's state
        # Each round runs every variant, so that a change in the machine's load reaches them all.
        rounds = [
            {name: timed_step(model, optimizer, tokens, folder, options) for name, options in VARIANTS.items()}
            for _ in range(arguments.rounds)
        ]

    print(f"{MODEL}, {shape[0]} x {shape[1]} tokens, AdamW, {torch.get_num_threads()} threads, {len(rounds)} rounds")
    print(f"{'recorder':26}{'seconds':>9}{'ratio':>7}{'range':>14}{'CPU ratio':>11}{'MiB':>7}")
    for name in VARIANTS:
        seconds = statistics.median(times[name][0] for times in rounds)
        wall, cpu = ([times[name][clock] / times["plain step"][clock] for times in rounds] for clock in (0, 1))
        ratios = f"{statistics.median(wall):7.2f}{min(wall):6.2f} to {max(wall):.2f}{statistics.median(cpu):11.2f}"
        print(f"{name:26}{seconds:9.2f}{ratios}{rounds[0][name][2] / 2**20:7.0f}")


if __name__ == "__main__":
    main()
