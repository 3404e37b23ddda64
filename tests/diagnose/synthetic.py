"""Captures of a made-up training run, written from the format's text with NumPy alone, and the judge's word on them.

`simulate` gives a correct run. A test then edits what the ranks stored. Rounding is imitated by noise of the size
that real runs have, so these captures test the judge's logic; real runs test its bounds.
"""

import itertools
import json
import math
import os
import subprocess
import tempfile
import zlib
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

ROWS, LENGTH, MAX_NORM = 24, 12, 0.5
SHAPES = {
    "embed.weight": (29, 24),
    "block.norm.weight": (24,),
    "block.up.weight": (48, 24),
    "block.down.weight": (24, 48),
    "block.down.bias": (24,),
    "head.weight": (29, 24),
}
TP_DIM = {"embed.weight": 0, "block.up.weight": 0, "block.down.weight": 1, "head.weight": 0}
MODULES = ("embed", "block.up", "block", "head")
NOISE = {"fp64": 1e-15, "fp32": 1e-6, "bf16": 1.5e-2, "fp16": 2e-3}
NUMPY = {"fp64": "<f8", "fp32": "<f4", "fp16": "<f2", "int64": "<i8"}
STORED = {"fp64": "F64", "fp32": "F32", "bf16": "BF16", "fp16": "F16", "int64": "I64"}


def random(*words):
    return np.random.default_rng(zlib.crc32(repr(words).encode()))


def rounded(values, dtype):
    with np.errstate(over="ignore"):
        if dtype != "bf16":
            return np.asarray(values).astype(NUMPY[dtype])
        bits = np.asarray(values, "<f4").view("<u4").astype("<u8")
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16, "<u4").view("<f4")


def perturbed(values, size, *seed):
    """The values with an error of exactly this relative size, in a random direction."""
    error = random(*seed).normal(size=np.shape(values))
    return values + error * (size * np.linalg.norm(np.ravel(values)) / np.linalg.norm(np.ravel(error)))


def container(table, data=b""):
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text + data


@dataclass
class Entry:
    key: str
    values: np.ndarray | None
    dtype: str
    fields: dict = field(default_factory=dict)
    file: "File | None" = None
    cut: object = None  # takes this entry's part from a whole tensor

    @property
    def name(self):
        return self.key.split("/", 1)[-1]


@dataclass
class File:
    header: dict
    entries: list = field(default_factory=list)
    data_rank: int = 0
    contributions: list = field(default_factory=list)

    def add(self, key, values, dtype, cut=None, **fields):
        self.entries.append(Entry(key, values if values is None else np.array(values), dtype, fields, self, cut))

    def index(self, axis):
        return next((item["index"] for item in self.header["mesh"] if item["name"] == axis), 0)

    def parts(self):
        """The safetensors table, and the bytes after it."""
        table, data, listed = {}, b"", []
        for number, entry in enumerate([*self.entries, *self.contributions]):
            listed.append({"key": entry.key, **entry.fields})
            if entry.values is None:
                continue
            name = entry.key if entry.key not in table else listed[-1].setdefault("data", f"block{number}")
            values = rounded(entry.values, entry.dtype)
            raw = (values.view("<u4") >> 16).astype("<u2").tobytes() if entry.dtype == "bf16" else values.tobytes()
            span = [len(data), len(data) + len(raw)]
            table[name] = {"dtype": STORED[entry.dtype], "shape": list(values.shape), "data_offsets": span}
            data += raw
        lists = {"tensors": listed[: len(self.entries)]}
        lists |= {"contributions": listed[len(self.entries) :]} if self.contributions else {}
        table["__metadata__"] = {"gradparity": json.dumps(lists | self.header)}
        return table, data


class Capture:
    def __init__(self, files=()):
        self.files = list(files)
        self.whole = {}  # by step and key
        self.local = {}  # by step, data rank and name: the gradient before the mean over ranks

    def select(self, ranks=None, step=None):
        return [
            file
            for file in self.files
            if (ranks is None or file.header["rank"] in ranks) and step in (None, file.header["step"])
        ]

    def entries(self, pattern, **where):
        found = [e for file in self.select(**where) for e in file.entries if fits(e.key, pattern)]
        assert found, f"no entry is {pattern}"
        return found

    def edit(self, pattern, change=None, dtype=None, fields=(), **where):
        """Replaces the values of each matching entry by `change(entry)`."""
        entries = self.entries(pattern, **where)
        for entry, values in [(e, change(e) if change else e.values) for e in entries]:
            entry.values, entry.dtype = values, dtype or entry.dtype
            entry.fields.update(fields)
        return self

    def scale(self, pattern, factor, **where):
        return self.edit(pattern, lambda e: e.values.astype(float) * factor, **where)

    def perturb(self, pattern, size, **where):
        """Adds an error of this relative size to each whole tensor, the same on all replicas."""

        def change(entry):
            whole = self.whole[entry.file.header["step"], entry.key]
            return entry.values + entry.cut(perturbed(whole, size, entry.key) - whole)

        return self.edit(pattern, change, **where)

    def poke(self, pattern, value, **where):
        for entry in self.entries(pattern, **where):
            entry.values.flat[0] = value
        return self

    def drop(self, pattern, **where):
        for entry in self.entries(pattern, **where):
            entry.file.entries = [e for e in entry.file.entries if e is not entry]
        return self

    def keep(self, pattern, **where):
        for file in self.select(**where):
            file.entries = [entry for entry in file.entries if fits(entry.key, pattern)]
        return self

    def set(self, ranks=None, step=None, **header):
        for file in self.select(ranks, step):
            file.header.update(header)
        return self

    def steps(self, *numbers):
        self.files = [file for file in self.files if file.header["step"] in numbers]
        return self

    def write(self, folder):
        folder.mkdir(parents=True)
        for file in self.files:
            name = "step{step}.rank{rank}.safetensors".format(**file.header)
            (folder / name).write_bytes(container(*file.parts()))
        return folder


def fits(key, patterns):
    return any(fnmatchcase(key, pattern) for pattern in patterns.split("|"))


def files_of(axes, step=0, **header):
    """An empty file per rank. `axes` lists (name, role, size), and the last one varies fastest."""
    places = list(itertools.product(*(range(size) for _, _, size in axes)))
    files = []
    for rank, place in enumerate(places):
        mesh = [{"name": n, "role": r, "size": s, "index": i} for (n, r, s), i in zip(axes, place, strict=True)]
        files.append(File({"format": 1, "step": step, "rank": rank, "world_size": len(places), "mesh": mesh, **header}))
    return files


def chunk(start, length, parts, index):
    size = -(-length // parts)
    first = min(size * index, length)
    return start + first, min(size, length - first)


def add_shard(file, sizes, key, whole, dtype):
    """TP cuts first. Then "fsdp" cuts the first dimension, or "flat" the flattened rest."""
    offset, extent = [0] * whole.ndim, list(whole.shape)
    for axis, dim in (("tp", TP_DIM.get(key.split("/")[1])), ("fsdp", 0 if whole.ndim else None)):
        if axis in sizes and dim is not None:
            offset[dim], extent[dim] = chunk(offset[dim], extent[dim], sizes[axis], file.index(axis))
    box = tuple(slice(start, start + length) for start, length in zip(offset, extent, strict=True))
    fields = {"shape": list(whole.shape), "offset": offset}
    start, length = chunk(0, math.prod(extent), sizes.get("flat", 1), file.index("flat"))
    if "flat" in sizes:
        fields |= {"extent": extent, "flat_offset": start}

    def cut(values):
        return np.ravel(values[box])[start : start + length] if "flat" in sizes else values[box]

    file.add(key, cut(whole), dtype, cut, **fields)


def batch(step, data=0):
    tokens = random("tokens", step, data).integers(1, 1000, (ROWS, LENGTH))
    counts = np.linspace(2, LENGTH, ROWS).astype(int)
    tokens[np.arange(LENGTH) >= counts[:, None]] = 0
    return tokens, counts


def simulate(layout="", precision="fp32", steps=1, *, shapes=SHAPES, seed=0, data=0, accumulation=1, **options):
    """A correct run on a layout such as "ddp=2,fsdp=2,tp=2". `seed` changes its rounding, and `data` its batches.

    Options: `strided` deals rows out in turn; `local_means` logs each microbatch's own mean loss; `mean_of_means`
    trains on those as well; `sgd` replaces Adam.
    """
    sizes = {name: int(size) for name, size in (item.split("=") for item in layout.split(",") if item)}
    axes = [(name, "tensor" if name == "tp" else "data", size) for name, size in sizes.items()]
    data_axes = [name for name in sizes if name != "tp"]
    ranks = math.prod(sizes[name] for name in data_axes)
    wide = "fp64" if precision == "fp64" else "fp32"
    shares = np.arange(ROWS).reshape(-1, ranks).T if options.get("strided") else np.arange(ROWS).reshape(ranks, -1)
    capture = Capture()

    def computed(values, *words):
        return rounded(perturbed(values, NOISE[precision], layout, seed, precision, *words), precision).astype(float)

    weights = {n: rounded(random(n).normal(0, 0.2, s), "fp32").astype(float) for n, s in shapes.items()}
    state = {f"{name}/{slot}": np.zeros(shape) for name, shape in shapes.items() for slot in ("mean", "square")}
    for step in range(steps):
        tokens, counts = batch(step, data)
        own_mean = np.zeros(ROWS)  # each row's weight where every microbatch counts the same
        for rows in shares.reshape(ranks * accumulation, -1):
            own_mean[rows] = 1 / (counts[rows].sum() * ranks * accumulation)
        weight = own_mean if options.get("mean_of_means") else np.full(ROWS, 1 / counts.sum())
        logged = own_mean if options.get("local_means") else weight
        losses = counts * random("loss", step, data).uniform(3, 5, ROWS)
        losses *= 1 + NOISE[precision] / 100 * random(layout, seed, step).normal(size=ROWS)

        whole = {f"param/{name}": values for name, values in weights.items()}
        whole |= {f"state/{slot}": values for slot, values in state.items() if step > 0}
        for name, shape in shapes.items():
            terms = random("terms", name, step, data).normal(size=(ROWS, *shape))
            for rank, rows in enumerate(shares):
                local = np.tensordot((weight * np.sqrt(counts))[rows] * ranks, terms[rows], 1)
                capture.local[step, rank, name] = computed(local, step, rank, name)
            whole[f"grad/{name}"] = rounded(sum(capture.local[step, r, name] for r in range(ranks)) / ranks, wide)
        norm = math.sqrt(sum((whole[f"grad/{name}"].astype(float) ** 2).sum() for name in shapes))
        for name in shapes:
            clipped = whole[f"clipped/{name}"] = whole[f"grad/{name}"].astype(float) * min(1, MAX_NORM / (norm + 1e-6))
            mean = state[f"{name}/mean"] = 0.9 * state[f"{name}/mean"] + 0.1 * clipped
            square = state[f"{name}/square"] = 0.99 * state[f"{name}/square"] + 0.01 * clipped**2
            adam = mean / (1 - 0.9 ** (step + 1)) / (np.sqrt(square / (1 - 0.99 ** (step + 1))) + 1e-8)
            weights[name] = rounded(weights[name] - (mean if options.get("sgd") else 1e-3 * adam), wide).astype(float)
        whole |= {f"updated/{name}": values for name, values in weights.items()}
        whole = {key: np.asarray(values, float) for key, values in whole.items()}
        per_row = [f"activation/{m}" for m in MODULES] + [f"activation_grad/{m}" for m in reversed(MODULES)]
        whole |= {key: computed(random(key, step, data).normal(size=(ROWS, LENGTH, 4)), step, key) for key in per_row}
        capture.whole |= {(step, key): values for key, values in whole.items()}

        for file in files_of(axes, step, precision={"compute": precision, "reduce": wide}, max_norm=MAX_NORM):
            for name in data_axes:
                file.data_rank = file.data_rank * sizes[name] + file.index(name)
            rows = shares[file.data_rank]
            file.add("input/tokens", tokens[rows], "int64", lambda v, r=rows: v[r], shape=[None, LENGTH])
            file.add("buffer/frequencies", 1e4 ** -np.linspace(0, 1, 16), "fp32", shape=[16])
            for key in per_row:
                file.add(key, whole[key][rows], precision, lambda v, r=rows: v[r], shape=[None, LENGTH, 4])
            parts = (losses * logged * ranks)[rows].reshape(accumulation, -1).sum(1)
            file.add("tokens", counts[rows].sum(), "int64", shape=[], partial=dict.fromkeys(data_axes, "sum"))
            file.add("loss", parts.sum(), wide, shape=[], partial=dict.fromkeys(data_axes, "avg"))
            if accumulation > 1:
                file.add("microbatch_tokens", counts[rows].reshape(accumulation, -1).sum(1), "int64")
                file.add("microbatch_loss", parts, wide)
            file.add("grad_norm", norm, wide, shape=[])
            for key, values in whole.items():
                if key not in per_row:
                    add_shard(file, sizes, key, values, wide)
            capture.files.append(file)
    return capture


def call(op="all_reduce", axes=("ddp",), **fields):
    """A line of the trace."""
    usual = {"reduce": "avg", "dtype": "fp32", "elements": 1000, "phase": "backward", "microbatch": 0}
    return {"op": op, "axes": list(axes), **usual, **fields}


def program(*args, **settings):
    command = [os.environ["GRADPARITY_PROGRAM"], *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **settings)


class Result:
    """What `diff` said. The fields of its one run are attributes."""

    def __init__(self, done):
        self.code, self.error = done.returncode, done.stderr
        self.run = json.loads(done.stdout)["runs"][0] if done.stdout else {}
        self.__dict__.update(self.run)

    def __repr__(self):
        shown = {key: self.run.get(key) for key in ("verdict", "reason", "findings", "notes")}
        return f"exit {self.code}: {self.error}{json.dumps(shown, indent=1)}"

    def passes(self, unchecked=None):
        assert (self.code, self.verdict, self.findings) == (0, "pass", []), self
        assert all(tensor["ok"] for tensor in self.tensors), self
        if unchecked is not None:
            assert [item["stage"] for item in self.unchecked] == unchecked.split()
        return self

    def fails(self, cause, says="", **fields):
        """`tensors` gives patterns: each must fit a tensor of the first finding, and each tensor one of them."""
        assert self.code == 1 and self.findings[0]["cause"] == cause, self
        finding = self.findings[0]
        assert says in " ".join([finding["message"], *finding["notes"]]), self
        if patterns := fields.pop("tensors", None):
            assert all(fits(key, patterns) for key in finding["tensors"]), self
            assert all(any(fits(key, p) for key in finding["tensors"]) for p in patterns.split("|")), self
        assert {name: finding.get(name) for name in fields} == fields, self
        return self

    def undecided(self, says):
        assert (self.code, self.verdict) == (3, "inconclusive") and says in self.reason, self

    def refused(self, *words):
        assert self.code == 2 and all(word in self.error for word in words), self

    def tensor(self, key, step=0):
        return next(item for item in self.tensors if (item["key"], item["step"]) == (key, step))


def diff(reference, candidate, *flags, truth=None, repeat=None, **settings):
    """Each side is a Capture or a folder."""
    with tempfile.TemporaryDirectory() as scratch:

        def folder(capture, name):
            return capture.write(Path(scratch, name)) if isinstance(capture, Capture) else capture

        args = [folder(reference, "reference"), folder(candidate, "candidate"), *flags]
        for name, capture in (("truth", truth), ("repeat", repeat)):
            args += [f"--{name}", folder(capture, name)] if capture else []
        return Result(program("diff", *args, "--json", "-", **settings))


def inspect(capture, *flags):
    """The exit code, and the output with its lines joined."""
    with tempfile.TemporaryDirectory() as scratch:
        done = program("inspect", capture.write(Path(scratch, "capture")), "--verbose", *flags)
    return done.returncode, " ".join((done.stdout + done.stderr).split())
