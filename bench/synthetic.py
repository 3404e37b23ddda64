"""Sketched captures of a step that never ran, with Llama-3-70B's tensors under FSDP.

The sketches are drawn, not computed: normal numbers of the sizes that real ones have, which add up as real ones do.
"""

import functools
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from gradparity.capture.fold import BUCKETS, mix
from gradparity.capture.sketch import HEAD, HEADER, SAMPLES
from safetensors.numpy import save_file

DIM, KV, FFN, VOCAB, LAYERS = 8192, 1024, 28672, 128256, 80
STEP, MAX_NORM, LR = 5, 1.0, 1e-4
# The standard deviations of the independent tensors. `move` is the update's.
SPREADS = {"param": 2e-2, "exp_avg": 1e-6, "exp_avg_sq": 1e-11, "grad": 1e-5, "move": LR}


def llama_70b(layers: int = LAYERS) -> dict[str, tuple[int, ...]]:
    block = {"attn.wq": (DIM, DIM), "attn.wk": (KV, DIM), "attn.wv": (KV, DIM), "attn.wo": (DIM, DIM)}
    block |= {"mlp.gate": (FFN, DIM), "mlp.up": (FFN, DIM), "mlp.down": (DIM, FFN)}
    shapes: dict[str, tuple[int, ...]] = {"embed.weight": (VOCAB, DIM)}
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in block.items()}
        shapes |= {f"layers.{layer}.{name}_norm.weight": (DIM,) for name in ("attn", "mlp")}
    return shapes | {"norm.weight": (DIM,), "head.weight": (VOCAB, DIM)}


@functools.cache
def sampled_positions(size: int) -> np.ndarray:
    return np.array([k * size // SAMPLES + mix(k + 1) % (size // SAMPLES) for k in range(SAMPLES)])


def statistics(shape: tuple[int, ...], spread: float, dtype: str = "fp32") -> dict[str, Any]:
    count = math.prod(shape)
    sums = {"squares": count * spread**2, "absolutes": 0.8 * count * spread, "peak": min(7, math.sqrt(count)) * spread}
    return {"dtype": dtype, "shape": shape, **sums, "nans": 0, "infinities": 0}


def write_step(folder: Path, shapes: dict[str, tuple[int, ...]], ranks: int, doubled: int | None = None) -> Path:
    """`ranks` divides every first dimension. Rank `doubled` doubles its shards of the gradients."""
    folder.mkdir()
    wholes = np.random.default_rng(0).standard_normal((len(shapes), len(SPREADS), BUCKETS + SAMPLES))

    def draw(rank: int) -> np.ndarray:
        return np.random.default_rng([1, rank]).standard_normal((len(shapes), len(SPREADS) + 1, BUCKETS + HEAD))

    # What the ranks have beside their shares of the whole cancels.
    mean = sum(map(draw, range(ranks))) / ranks * (np.arange(BUCKETS + HEAD) < BUCKETS)
    for rank in range(ranks):
        write_rank(folder, shapes, (wholes, draw(rank) - mean), rank, ranks, 2 if rank == doubled else 1)
    return folder


def write_rank(
    folder: Path,
    shapes: dict[str, tuple[int, ...]],
    normals: tuple[np.ndarray, np.ndarray],
    rank: int,
    ranks: int,
    fault: int,
) -> None:
    """`normals` make the whole tensors, and the rank's own part of them."""
    norm = SPREADS["grad"] * math.sqrt(sum(map(math.prod, shapes.values())))
    clip = min(1.0, MAX_NORM / (norm + 1e-6))
    data = {"loss": np.array(2.0, np.float32), "grad_norm": np.array(norm, np.float32)}
    entries: list[dict[str, Any]] = [{"key": "loss", "partial": {"fsdp": "avg"}}, {"key": "grad_norm"}]
    contributions = []
    for (name, shape), whole, noise in zip(shapes.items(), *normals, strict=True):
        size, local = math.prod(shape), (shape[0] // ranks, *shape[1:])
        buckets, apart = math.sqrt(size / BUCKETS) * whole[:, :BUCKETS], math.sqrt(size / BUCKETS * ranks)
        samples = whole[:, BUCKETS:][:, sampled_positions(size) * ranks // size == rank]
        shards = np.hstack([(buckets + apart * noise[:-1, :BUCKETS]) / ranks, samples, noise[:-1, BUCKETS:]])
        drawn = {kind: (shard * spread, spread) for (kind, spread), shard in zip(SPREADS.items(), shards, strict=True)}
        gradient, spread = drawn["grad"]
        held = {
            f"param/{name}": drawn["param"],
            f"state/{name}/exp_avg": drawn["exp_avg"],
            f"state/{name}/exp_avg_sq": drawn["exp_avg_sq"],
            f"grad/{name}": (gradient * fault, spread * fault),
            f"clipped/{name}": (gradient * fault * clip, spread * fault * clip),
            f"updated/{name}": (drawn["param"][0] + drawn["move"][0], math.hypot(SPREADS["param"], LR)),
        }
        place = {"shape": shape, "offset": [rank * local[0], *[0] * len(local[1:])]}
        for key, (values, deviation) in held.items():
            data[key] = values.astype(np.float32)
            entries.append({"key": key, **place, "sketch": statistics(local, deviation)})
        term = buckets[list(SPREADS).index("grad")] + apart * noise[-1, :BUCKETS]
        data[f"contribution/{name}"] = (term * spread).astype(np.float32)
        sketch = statistics(shape, spread * math.sqrt(ranks), "bf16")
        contributions.append({"key": f"grad/{name}", "data": f"contribution/{name}", "microbatch": 0, "sketch": sketch})
    calls = [{"op": "reduce_scatter", "reduce": "avg", "dtype": "fp32", "keys": [f"grad/{name}"]} for name in shapes]
    header = {
        "format": 1,
        "requires": ["sketch"],
        "sketch": HEADER,
        "step": STEP,
        "rank": rank,
        "world_size": ranks,
        "mesh": [{"name": "fsdp", "role": "data", "size": ranks, "index": rank}],
        "precision": {"compute": "bf16", "reduce": "fp32", "master": "fp32"},
        "device": "cuda",
        "max_norm": MAX_NORM,
        "optimizers": [{"name": "AdamW", "parameters": list(shapes), "settings": {"lr": LR}}],
        "collectives": [call | {"axes": ["fsdp"], "phase": "backward", "microbatch": 0} for call in calls],
        "tensors": entries,
        "contributions": contributions,
    }
    save_file(data, folder / f"step{STEP}.rank{rank}.safetensors", {"gradparity": json.dumps(header)})
