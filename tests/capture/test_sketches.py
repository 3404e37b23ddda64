"""Sketches are what the manual says, in C++ and in Python, and a damaged one is refused."""

import json
import re
from pathlib import Path

import gradparity
import numpy as np
import pytest
import torch
from capture import specified
from capture.specified import sketched, with_contributions
from diagnose.synthetic import Capture, Result, diff, files_of, program, simulate
from gradparity.capture import fold
from gradparity.capture.files import read_header
from gradparity.capture.layout import Layout
from gradparity.capture.sketch import sketches_of
from safetensors.numpy import load_file

MANUAL = Path(__file__).parents[2] / "docs" / "capture-format.md"
FILE, UP = "step0.rank1.safetensors", "grad/block.up.weight"


def by_the_manual(values, layout, _):
    size = int(np.prod(layout.shape))
    box = tuple(slice(span.start, span.stop) for (span,) in layout.spans)
    positions = np.arange(size).reshape(layout.shape)[box].ravel()[layout.flat or 0 :][: values.numel()]
    return specified.sketch(values.double().numpy(), positions, size)


def by_the_program(values, layout, folder):
    """Another rank holds all of the tensor, so that the capture is whole."""
    files = files_of([("tp", "tensor", 2)])
    dtype = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[values.dtype]
    files[0].add("grad/w", values.double().numpy(), dtype, **next(layout.blocks())[1])
    files[1].add("grad/w", np.zeros(layout.shape), dtype)
    assert program("sketch", Capture(files).write(folder / "whole"), folder / "out").returncode == 0
    path = folder / "out" / "step0.rank0.safetensors"
    (entry,) = read_header(path)[0]["tensors"]
    return load_file(path)[entry.get("data", "grad/w")], entry["sketch"]


def by_the_recorder(values, layout, _):
    assert fold._native_fold() is not None
    (sketch,) = sketches_of(values, layout)
    return sketch.values.numpy(), sketch.fields["sketch"]


def by_torch_alone(values, layout, _):
    """As on a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fold, "_native_fold", lambda: None)
        patch.setattr(fold, "_CHUNK", 1 << 14)
        (sketch,) = sketches_of(values, layout)
    return sketch.values.numpy(), sketch.fields["sketch"]


WRITERS = [by_the_program, by_the_recorder, by_torch_alone]


@pytest.mark.parametrize("writer", [by_the_manual, *WRITERS])
def test_the_manual_s_vector(writer, tmp_path):
    expected = json.loads(re.search(r"## Test vector.*?```json(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    block = (torch.arange(30 * 50.0) % 7 - 2).view(30, 50)[10:30, 5:45]
    stored, statistics = writer(block, Layout((30, 50), ((range(10, 30),), (range(5, 45),))), tmp_path)
    assert {
        "mix": [specified.mix(x) for x in range(1, 4)],
        "length": len(stored),
        "first_buckets": stored[:8].tolist(),
        "weighted_buckets": float(stored[:512] @ np.arange(1, 513)),
        "first_samples": stored[512:520].tolist(),
        "head": stored[-16:].tolist(),
        **{name: round(statistics[name], 9) for name in ("squares", "absolutes", "peak")},
    } == expected


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("writer", WRITERS)
def test_any_block_s_sketch_is_the_manual_s(writer, seed, tmp_path):
    draw = np.random.default_rng(seed)
    shape = [(400_001,), (700, 611), (40, 9, 1031)][seed % 3]
    spans = tuple((range(draw.integers(size // 4 + 1), size - draw.integers(size // 4 + 1)),) for size in shape)
    layout = Layout(shape, spans)
    values = torch.from_numpy(draw.normal(size=layout.extent[::-1])).permute(*reversed(range(len(shape))))
    values = values.to([torch.float64, torch.float32, torch.bfloat16, torch.float16][seed % 4])
    if seed % 2:
        layout, values = Layout(shape, spans, flat=777), values.flatten()[777:-333]
        values[100], values[2000] = torch.nan, -torch.inf
    (stored, statistics), (expected, sums) = writer(values, layout, tmp_path), by_the_manual(values, layout, None)
    np.testing.assert_allclose(stored, expected, rtol=1e-7, atol=1e-10)
    assert {name: statistics[name] for name in sums} == pytest.approx(sums, rel=1e-12)


@pytest.mark.parametrize("error", ["noise", "rank one", "one row", "one element"])
def test_a_sketch_keeps_the_length_of_any_kind_of_error(error):
    def ratio(draw):
        left, right = draw.normal(size=(96, 1)), draw.normal(size=(1, 1024))
        values = {
            "noise": draw.normal(size=(96, 1024)),
            "rank one": left * right,
            "one row": (left == left.max()) * right,
            "one element": (left == left.max()) * (right == right.max()) * 1.0,
        }[error]
        return np.linalg.norm(specified.buckets(values, np.arange(values.size))) / np.linalg.norm(values)

    ratios = [ratio(np.random.default_rng(seed)) for seed in range(50)]
    assert min(ratios) > 0.85 and max(ratios) < 1.15


def test_any_mix_of_whole_and_sketched_captures_compares():
    for reference in (simulate("tp=2"), sketched(simulate("fsdp=3"))):
        diff(reference, sketched(simulate("flat=3,tp=2"))).passes()
        diff(reference, sketched(simulate("flat=3,tp=2").scale(UP, 3))).fails("wrong_scale", factor=pytest.approx(3))
    diff(sketched(simulate("fsdp=3")), simulate("ddp=2").scale(UP, 3)).fails("wrong_scale", factor=pytest.approx(3))


def test_the_stated_power_holds_for_sketches():
    power = diff(simulate(), sketched(simulate("fsdp=2"))).passes().power
    assert power["overall"] > diff(simulate(), simulate("fsdp=2")).power["overall"]
    for key in ("grad/embed.weight", UP, "grad/head.weight"):
        assert diff(simulate(), sketched(simulate("fsdp=2").perturb(key, power["weakest"]))).code == 1


def test_the_stored_sample_with_sketches_and_contributions_still_reads():
    sample = Path(__file__).with_name("format1")
    run = Result(program("inspect", sample / "sketched", "--json", "-")).passes()
    assert "balance" in run.checked


def test_sketching_never_replaces_anything(tmp_path):
    folder = simulate().write(tmp_path / "whole")
    Result(program("sketch", folder, folder)).refused("whole", "new or empty folder")


def entry_of(file):
    return next(entry for entry in file.entries if entry.key == UP)


def cut_short(entry):
    entry.values = entry.values[:-1]


DAMAGE = {
    "sketch.seed": lambda file: file.header["sketch"].update(seed=1),
    "sketch.size": lambda file: file.header["sketch"].update(size=1024),
    "sketch.samples": lambda file: file.header["sketch"].pop("samples"),
    "sketch: missing": lambda file: file.header.pop("sketch"),
    "requires": lambda file: file.header.pop("requires"),
    "sketch.squares": lambda file: entry_of(file).fields["sketch"].pop("squares"),
    "sketch.absolutes": lambda file: entry_of(file).fields["sketch"].update(absolutes=0),
    "sketch.peak": lambda file: entry_of(file).fields["sketch"].update(peak=-1),
    "sketch.nans": lambda file: entry_of(file).fields["sketch"].update(nans=10**6),
    "sketch.dtype": lambda file: entry_of(file).fields["sketch"].update(dtype="fp24"),
    "has the size": lambda file: cut_short(entry_of(file)),
    "do not fit its statistics": lambda file: entry_of(file).values.fill(np.nan),
    "contributions[0].microbatch": lambda file: file.contributions[0].fields.pop("microbatch"),
    "contributions[1].sketch.peak": lambda file: file.contributions[1].fields["sketch"].pop("peak"),
    "contributions[2].terms": lambda file: file.contributions[2].fields.update(terms=0),
    "contributions[2].scale": lambda file: file.contributions[2].fields.update(scale=0),
    "contributions[2].sketch": lambda file: cut_short(file.contributions[2]),
    "shape": lambda file: file.contributions[2].fields["sketch"].update(shape=[24, 48]),
    "contributions": lambda file: file.contributions.clear(),
}


@pytest.mark.parametrize("words", [None, *DAMAGE])
def test_a_damaged_sketch_is_refused(words, tmp_path):
    run = sketched(with_contributions(simulate("fsdp=2")))
    DAMAGE.get(words, lambda _: None)(run.files[1])
    result = Result(program("inspect", run.write(tmp_path / "run"), "--json", "-"))
    result.refused(FILE, words) if words else result.passes()


@pytest.mark.parametrize("settings", [{}, {"lr": 0.15}, {"maximize": True}], ids=str)
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_move_in_a_few_rows_is_judged_though_no_sample_lies_there(kind, settings, tmp_path):
    for name, own in (("reference", {}), ("candidate", settings)):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(50_000, 16), torch.nn.Linear(16, 64))
        groups = [{"params": model[0].parameters(), **own}, {"params": model[1].parameters()}]
        optimizer = kind(groups, lr=0.1, weight_decay=0)
        with gradparity.record(tmp_path / name, model, optimizer, sketch=True):
            model(torch.arange(5, 25)).square().sum().backward()
            optimizer.step()
    result = diff(tmp_path / "reference", tmp_path / "candidate")
    result.fails("wrong_update", tensors="updated/0.weight") if settings else result.passes()
