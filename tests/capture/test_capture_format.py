"""Every way in which the format lets a writer say where values belong."""

import itertools
import math
import resource
from pathlib import Path

import numpy as np
import pytest
from diagnose.synthetic import (
    LENGTH,
    SHAPES,
    Capture,
    batch,
    diff,
    files_of,
    inspect,
    program,
    random,
    rounded,
    simulate,
)

UP = "grad/block.up.weight"


def test_the_stored_sample_of_format_1_still_reads():
    sample = Path(__file__).with_name("format1")
    diff(sample / "single", sample / "sharded").passes(unchecked="")
    assert program("inspect", sample / "sharded").returncode == 0


def test_either_side_may_be_sharded():
    diff(simulate("flat=3,tp=2", steps=2), simulate("fsdp=4", steps=2, strided=True)).passes(unchecked="")
    diff(simulate("flat=3", strided=True), simulate()).passes(unchecked="")
    diff(simulate("flat=3"), simulate("fsdp=4").scale(UP, 4)).fails("wrong_scale", factor=4)


def test_ranks_need_not_follow_the_mesh_in_order():
    run = simulate("fsdp=2,tp=3").poke(UP, np.nan, ranks=[1])
    for file in run.files:
        file.header["rank"] = 5 - file.header["rank"]
    diff(simulate(), run).fails("non_finite", rank=4)


def test_scales_are_applied():
    run = simulate("fsdp=2", "fp16").scale("*grad/*|loss", 1024)
    diff(simulate("", "fp16"), run).fails("wrong_scale", factor=pytest.approx(1024, rel=0.01))
    diff(simulate("", "fp16"), run.edit("*grad/*|loss", fields={"scale": 1 / 1024})).passes(unchecked="")


@pytest.mark.parametrize(("how", "factor"), [("avg", 1), ("sum", 1 / 3)])
def test_partial_values_are_combined(how, factor):
    run = simulate("ddp=3")
    run.edit(UP, lambda e: run.local[0, e.file.data_rank, e.name] * factor, fields={"partial": {"ddp": how}})
    diff(simulate(), run).passes(unchecked="")


def test_blocks_of_one_key_may_differ_in_their_partial_axes():
    run = simulate("tp=2").keep("grad/*").drop(UP)
    whole = run.whole[0, UP]
    for rank, file in enumerate(run.files):
        file.add(UP, whole[16 * rank : 16 * rank + 16], "fp32", shape=[48, 24], offset=[16 * rank, 0])
        file.add(UP, whole[32:] * (0.25, 0.75)[rank], "fp32", shape=[48, 24], offset=[32, 0], partial={"tp": "sum"})
    diff(simulate(), run).passes()


def test_ranks_may_hold_nothing_of_a_tensor():
    shapes = SHAPES | {"gate": (3, 2), "temperature": ()}
    run = simulate("fsdp=8", shapes=shapes).drop("*/gate", ranks=[6, 7])
    run.edit("*/gate", lambda e: np.zeros(0), ranks=[5])
    diff(simulate(shapes=shapes), run).passes(unchecked="")


def test_a_rank_may_have_no_rows():
    run = simulate("ddp=2").keep("input/*|activation/*|grad/*")
    run.edit("input/*", lambda e: batch(0)[0], ranks=[0]).edit("activation/*", lambda e: run.whole[0, e.key], ranks=[0])
    run.edit("input/*|activation/*", lambda e: np.zeros(0), ranks=[1])
    assert {"data", "forward"} <= set(diff(simulate(), run).passes().checked)


@pytest.mark.parametrize("rows", [None, -1, 7])
def test_shape_and_offset_are_advisory_along_the_rows(rows):
    run = simulate("ddp=3", strided=True)
    run.edit("activation/*", fields={"shape": [rows, LENGTH, 4], "offset": [rows, 0, 0]})
    diff(simulate(), run.edit("input/*", fields={"shape": None, "offset": None})).passes(unchecked="")


@pytest.mark.parametrize(
    ("change", "fields"),
    [
        (lambda e: e.values.swapaxes(0, 1), {"row_dim": 1, "shape": [LENGTH, None, 4]}),
        (lambda e: e.values.swapaxes(0, 1), {"row_dim": -2, "shape": [LENGTH, None, 4]}),
        (lambda e: e.values.reshape(-1, 4), {"shape": [None, 4]}),
    ],
)
def test_activations_follow_their_rows_in_any_layout(change, fields):
    def judge(run):
        return diff(*(capture.edit("activation*", change, fields=fields) for capture in (simulate(), run)))

    judge(simulate("ddp=3", strided=True)).passes(unchecked="")
    judge(simulate("ddp=3", strided=True).scale("activation/head", 2, ranks=[2])).fails("forward_divergence")


def test_sequence_shards_and_microbatches_are_joined():
    run = simulate("ddp=2,tp=2", strided=True)
    for entry in run.entries("input/*|activation*"):
        start = 6 * entry.file.index("tp")
        entry.fields["offset"] = [None, start, 0][: entry.values.ndim]
        entry.file.add(entry.key, entry.values[5:, start : start + 6], entry.dtype, **entry.fields)
        entry.values = entry.values[:5, start : start + 6]
    diff(simulate(), run).passes(unchecked="")


def test_rows_are_matched_jointly():
    def labelled(run, labels):
        for entry in run.entries("input/tokens"):
            entry.file.add("input/labels", entry.cut(labels), "int64")
        return run

    labels = batch(0)[0] + 1
    diff(labelled(simulate(), labels), labelled(simulate("ddp=2", strided=True), labels)).passes(unchecked="")
    diff(labelled(simulate(), labels), labelled(simulate("ddp=2"), labels[::-1])).fails("data_mismatch")


def test_real_inputs_match_after_a_cast():
    # The first value lies above a tie of bf16, but on it once it has been rounded to fp32.
    pixels = random().normal(size=(24, 3))
    pixels[0, 0] = 1 + 2**-8 + 2**-40

    def fed(run, dtype):
        return run.edit("input/*", lambda e: e.cut(pixels), dtype, {"shape": None})

    diff(fed(simulate(), "fp64"), fed(simulate("ddp=2"), "bf16")).passes(unchecked="")


def test_padding():
    def trimmed(shift=lambda rows: rows, spare=0):
        def trim(entry):
            return shift(entry.values[:, : (entry.values != 0).sum(1).max() - spare])

        run = simulate("ddp=3").keep("input/*|grad/*")
        return run.edit("input/*", trim, fields={"shape": None})

    def to_the_left(rows):
        return np.array([np.roll(row, (row == 0).sum()) for row in rows])

    assert "data" in diff(simulate(), trimmed()).passes().checked
    diff(simulate(), trimmed().poke("input/*", 1234, ranks=[1])).fails("data_mismatch")
    diff(simulate(), trimmed(spare=1)).fails("data_mismatch", "cut to other lengths")
    reference = simulate().edit("input/*", lambda e: to_the_left(e.values))
    assert "data" not in diff(reference, trimmed(to_the_left)).passes().checked


def test_tensors_without_rows():
    def with_others(run, table=1.0):
        for file in run.files:
            file.add("input/positions", np.arange(LENGTH) * table, "fp32", row_dim=None)
            file.add("input/count", len(file.entries[0].values), "int64")
            file.add("activation/table", np.arange(5.0), "fp32", row_dim=None)
            file.add("activation/criterion", 3.0 + file.data_rank, "fp32")
        return run

    reference = with_others(simulate())
    diff(reference, with_others(simulate("ddp=2"))).passes(unchecked="")
    assert inspect(with_others(simulate("ddp=2")))[0] == 0
    diff(reference, with_others(simulate("ddp=2"), 2.0)).fails("data_mismatch", tensors="input/positions")
    diff(reference, with_others(simulate("ddp=2")).scale("activation/table", 2)).fails("forward_divergence")
    unordered = with_others(simulate("ddp=2", strided=True)).drop("input/*")
    diff(reference, unordered).passes(unchecked="data forward backward")


@pytest.mark.parametrize("infinity", ["inf", math.inf])
def test_general_clips(infinity):
    def clipped(layout):
        run = simulate(layout).keep("grad/*|clipped/*")
        whole = {name: run.whole[0, f"grad/{name}"] for name in SHAPES}
        largest = max(np.abs(values).max() for name, values in whole.items() if name.startswith("block"))
        total = np.abs(whole["head.weight"]).sum()
        for file in run.files:
            file.add("norms/block", largest, "fp32")
            file.add("norms/head", total, "fp32")
        factors = {"block": 0.1 / (largest + 1e-6), "head": 2 / (total + 1e-6), "embed": 1}
        run.edit("clipped/*", lambda e: e.cut(whole[e.name]) * factors[e.name.split(".")[0]])
        clips = [
            {"keys": ["block.*"], "norm_type": infinity, "max_norm": 0.1, "norm_key": "norms/block"},
            {"keys": ["grad/head.weight"], "norm_type": 1, "max_norm": 2, "norm_key": "norms/head"},
            {"keys": ["embed.weight"], "max_norm": infinity, "norm_key": "norms/embed"},
        ]
        return run.set(max_norm=None, clips=clips)

    assert "clipping" in diff(clipped(""), clipped("fsdp=2")).passes().checked
    diff(clipped(""), clipped("fsdp=2").scale("norms/head", 1.01)).fails("wrong_clip_norm", tensors="norms/head")
    diff(clipped(""), clipped("fsdp=2").scale("clipped/embed*", 0.5)).fails("wrong_clip_norm")


def test_what_a_reader_does_not_know_is_ignored(tmp_path):
    run = simulate("ddp=2").set(later={"field": [1]}, requires=[], optimizers=[{"name": "NaN", "eps": math.nan}])
    run.edit("grad/*", fields={"colour": "blue"})
    for file in run.files:
        file.add("hessian/head.weight", np.nan, "fp32", shape="unknown")
    folder = run.write(tmp_path / "run")
    for stray in ("notes.txt", "step0.rank2.safetensors.tmp", ".step0.rank0.safetensors", "model.safetensors"):
        (folder / stray).write_text("stray")
    diff(simulate(), folder).passes(unchecked="")


def scatter(tensors, seed):
    """Cuts each tensor along each axis of a random mesh in a random way."""
    rng = random("scatter", seed)
    axes = [(f"axis{a}", str(rng.choice(["data", "tensor"])), int(rng.integers(1, 4))) for a in range(rng.integers(4))]
    files = files_of(axes, precision={"compute": "fp32"})
    for key, whole in tensors.items():
        # A part is (its place so far, offset, values, partial axes).
        parts = [((), [0] * whole.ndim, whole, {})]
        for name, _, size in axes:
            way = rng.choice(["copy", "sum", "avg"] + ["cut"] * 3 * (whole.ndim > 0))
            dim, weights = rng.integers(max(whole.ndim, 1)), rng.dirichlet([1] * size) * (size if way == "avg" else 1)
            finer = []
            for place, offset, values, partial in parts:
                if way == "cut":
                    ends = [0, *np.sort(rng.integers(values.shape[dim] + 1, size=size - 1)).tolist(), values.shape[dim]]
                    for i, (start, end) in enumerate(itertools.pairwise(ends)):
                        moved = [at + start * (d == dim) for d, at in enumerate(offset)]
                        finer.append(
                            ((*place, i), [int(at) for at in moved], values.take(range(start, end), dim), partial)
                        )
                else:
                    terms = [values if way == "copy" else values * weight for weight in weights]
                    declared = partial if way == "copy" else partial | {name: str(way)}
                    finer += [((*place, i), offset, term, declared) for i, term in enumerate(terms)]
            parts = finer
        for file, (_, offset, values, partial) in zip(files, parts, strict=True):
            scale = 2.0 ** int(rng.integers(-3, 4))
            fields = {"shape": list(whole.shape), "offset": offset, "partial": partial, "scale": scale}
            if rng.random() < 0.5:
                file.add(key, values / scale, "fp64", **fields)
                continue
            ends = [0, *np.sort(rng.integers(values.size + 1, size=2)).tolist(), values.size]
            for start, end in itertools.pairwise(ends):
                flat = np.ravel(values)[start:end] / scale
                file.add(key, flat, "fp64", **fields, extent=list(np.shape(values)), flat_offset=start)
    return Capture(files)


@pytest.mark.parametrize("seed", range(40))
def test_the_verdict_is_the_same_however_tensors_are_cut(seed):
    rng = random("tensors", seed)
    shapes = [tuple(rng.integers(1, 8, rng.integers(5))) for _ in range(4)] + [(7, 9)]
    right = {f"grad/t{i}": rounded(rng.normal(size=shape), "fp32").astype(float) for i, shape in enumerate(shapes)}
    reference = scatter(right, -seed - 1)
    assert all(t["error"] < 1e-14 for t in diff(reference, scatter(right, seed)).passes().tensors)

    one_off = right["grad/t4"].copy()
    one_off.flat[rng.integers(63)] += 0.5
    result = diff(reference, scatter(right | {"grad/t4": one_off}, seed)).fails("unexplained", tensors="grad/t4")
    assert result.tensor("grad/t4")["error"] == pytest.approx(0.5 / np.linalg.norm(right["grad/t4"]), rel=1e-3)
    scaled = scatter({key: 1.5 * values for key, values in right.items()}, seed)
    diff(reference, scaled).fails("wrong_scale", factor=pytest.approx(1.5))


def test_a_thousand_ranks_need_no_thousand_descriptors():
    whole = random().normal(size=(1024, 8))
    single, many = files_of([]), files_of([("replicate", "data", 4), ("shard", "data", 256)])
    single[0].add("grad/w", whole, "fp32")
    for file in many:
        start = 4 * file.index("shard")
        file.add("grad/w", whole[start : start + 4], "fp32", shape=[1024, 8], offset=[start, 0])

    def judge(run):
        return diff(Capture(single), run, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)))

    judge(Capture(many)).passes()
    judge(Capture(many).poke("grad/w", np.nan, ranks=[777])).fails("non_finite", rank=777)
