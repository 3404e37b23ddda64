"""The sketch as docs/capture-format.md words it, in NumPy, and sketched captures made with it."""

import numpy as np
from diagnose.synthetic import Entry

HEADER = {"size": 512, "samples": 256, "seed": 0}


def mix(x):
    for _ in range(2):
        x = (x ^ x >> 16) * 0x45D9F3B % 2**32
    return x ^ x >> 16


def buckets(values, positions):
    segment, offset = np.divmod(positions.ravel(), 512)
    place = offset + mix(2 * segment + 1) % 1024
    return np.bincount(place % 512, values.ravel() * (-1.0) ** (mix(2 * offset) + place // 512), 512)


def sampled(size):
    return [k * size // 256 + mix(k + 1) % (size // 256) for k in range(256)]


def sketch(values, positions, size):
    """What is stored for a block, and its statistics."""
    finite = np.where(np.isfinite(values), values, 0).ravel().astype(float)
    held = dict(zip(positions.ravel().tolist(), finite, strict=True))
    samples = [held[position] for position in sampled(size) if position in held] if size > 512 else []
    statistics = {
        "squares": float(finite @ finite),
        "absolutes": float(abs(finite).sum()),
        "peak": float(abs(finite).max()),
        "nans": int(np.isnan(values).sum()),
        "infinities": int(np.isinf(values).sum()),
    }
    return np.concatenate([buckets(finite, positions), samples, finite[:16]]), statistics


def sketched(run):
    """A simulated run's weights, gradients and state become sketches. Its activations are dropped."""
    run.drop("activation*")
    for file in run.files:
        file.header |= {"requires": ["sketch"], "sketch": dict(HEADER)}
        for entry in list(file.entries):
            shape = entry.fields.get("shape", [])
            if entry.key.startswith("input/") or np.prod(shape) <= 512:
                continue
            stored, statistics = sketch(
                entry.values, entry.cut(np.arange(np.prod(shape)).reshape(shape)), np.prod(shape)
            )
            entry.fields["sketch"] = {"dtype": entry.dtype, "shape": list(entry.values.shape), **statistics}
            entry.values = stored
    return run


def with_contributions(run):
    """Each rank of a simulated run without TP lists its own gradients, as one microbatch's."""
    for file in run.files:
        file.header["sketch"] = dict(HEADER)
        for (step, rank, name), values in run.local.items():
            if (step, rank) != (file.header["step"], file.data_rank):
                continue
            stored, statistics = sketch(values, np.arange(values.size), values.size)
            fields = {"microbatch": 0, "sketch": {"dtype": "fp32", "shape": list(values.shape), **statistics}}
            file.contributions.append(Entry(f"grad/{name}", stored[:512], "fp32", fields, file))
    return run
