"""A damaged capture ends in exit 2, with the file's name and what is wrong with it."""

import os
import shutil

import pytest
from diagnose.synthetic import container, diff, program, simulate

FILE, UP = "step0.rank1.safetensors", "grad/block.up.weight"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return simulate().write(tmp_path_factory.mktemp("captures") / "reference")


def axis(**fields):
    return {"name": "fsdp", "role": "data", "size": 2, "index": 1, **fields}


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ({"format": 2}, "newer than format 1"),
        ({"format": "1"}, "format"),
        ({"requires": ["sparse"]}, "sparse"),
        ({"run": "another"}, "the run"),
        ({"world_size": 4, "mesh": [axis(size=4)]}, "world_size"),
        ({"world_size": 3}, "do not multiply"),
        ({"world_size": 10**9}, "65536"),
        ({"mesh": [axis(role="tensor")]}, "the mesh"),
        ({"mesh": [axis(role="diagonal")]}, "diagonal"),
        ({"mesh": [axis(index=0)]}, "same place"),
        ({"mesh": [axis(index=2)]}, "index"),
        ({"mesh": [axis(), axis(size=1, index=0)]}, "names two axes"),
        ({"mesh": [axis(name=str(i)) for i in range(17)]}, "at most 16 axes"),
        ({"precision": {"compute": "bf16", "reduce": "fp32"}}, "the precision"),
        ({"precision": {"compute": "fp24"}}, "unknown precision"),
        ({"max_norm": -1}, "max_norm"),
        ({"max_norm": float("nan")}, "max_norm"),
        ({"tensors": None}, "tensors"),
        ({"tensors": [{"key": "grad/nowhere"}]}, "holds no tensor"),
        ({"collectives": [{"axes": ["fsdp"]}]}, "collectives[0].op"),
        ({"collectives": [{"op": "send", "peer": 2}]}, "collectives[0].peer"),
    ],
)
def test_a_bad_header(reference, header, words):
    diff(reference, simulate("fsdp=2").set(ranks=[1], **header)).refused(FILE, words)


@pytest.mark.parametrize(
    ("key", "fields", "words"),
    [
        (UP, {"offset": [25, 0]}, "lies outside"),
        (UP, {"offset": [-1, 0]}, "offset[0]"),
        (UP, {"offset": [2**63, 0]}, "offset[0]"),
        (UP, {"offset": [0]}, "one per dimension"),
        (UP, {"shape": [2**40, 2**40]}, "overflows"),
        (UP, {"shape": [49, 24]}, "the shape of"),
        (UP, {"shape": [1152], "offset": None}, "flat_offset"),
        (UP, {"shape": [1] * 17}, "at most 16"),
        (UP, {"flat_offset": 1000, "offset": None}, "lies outside"),
        (UP, {"flat_offset": 0, "extent": [2**40, 2**40]}, "overflows"),
        (UP, {"partial": {"tp": "sum"}}, "no such axis"),
        (UP, {"partial": {"fsdp": "max"}}, "sum"),
        (UP, {"scale": float("inf")}, "scale"),
        ("loss", {"partial": {"fsdp": "sum"}}, "partial axes"),
        ("activation/head", {"shape": [None, 2**55, 4]}, "overflows"),
        ("activation/head", {"row_dim": 3}, "row_dim"),
    ],
)
def test_a_bad_entry(reference, key, fields, words):
    diff(reference, simulate("fsdp=2").edit(key, fields=fields, ranks=[1])).refused(FILE, words)


def with_stored(**fields):
    return lambda table, data: container(table | {UP: table[UP] | fields}, data)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda table, data: b"", "empty"),
        (lambda table, data: b"\1\2\3", "truncated"),
        (lambda table, data: container(table, data)[:500], "past the end"),
        (lambda table, data: container(table, data[:-1]), "truncated"),
        (lambda table, data: b"\xff" * 8 + container(table, data)[8:], "past the end"),
        (lambda table, data: container(table, data).replace(b"{", b"?", 1), "malformed JSON"),
        (lambda table, data: container([], data), "object"),
        (lambda table, data: container(table | {"__metadata__": {}}, data), "no capture"),
        (lambda table, data: container(table | {"__metadata__": {"gradparity": "[" * 10**5}}, data), "limit of 64"),
        (with_stored(data_offsets=[0, 2**62]), "past the end"),
        (with_stored(data_offsets=[8, 0]), "data_offsets"),
        (with_stored(shape=[24, 25]), "bytes where"),
        (with_stored(shape=[2**32, 2**32]), "overflows"),
        (with_stored(dtype="C64"), "unknown dtype"),
    ],
)
def test_a_bad_file(reference, tmp_path, spoil, words):
    run = simulate("fsdp=2")
    folder = run.write(tmp_path / "run")
    (folder / FILE).write_bytes(spoil(*run.files[1].parts()))
    diff(reference, folder).refused(FILE, words)


def oversized(file):
    file.write_bytes((2 * 10**8).to_bytes(8, "little"))
    os.truncate(file, 3 * 10**8)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda file: file.unlink(), (FILE, "missing")),
        (lambda file: shutil.copy(file.with_name("step0.rank0.safetensors"), file), (FILE, "repeats")),
        (lambda file: shutil.copy(file, file.with_name("step0.rank01.safetensors")), (FILE, "repeated")),
        (lambda file: (file.unlink(), os.mkfifo(file)), (FILE, "not a regular file")),
        (lambda file: [f.unlink() for f in file.parent.glob("step1.*")], ("step1.rank0", "consecutive")),
        (lambda file: [f.unlink() for f in file.parent.iterdir()], ("run", "no step<S>")),
        (lambda file: shutil.rmtree(file.parent), ("run", "No such file")),
        (oversized, (FILE, "past the limit")),
    ],
)
def test_a_bad_folder(reference, tmp_path, spoil, words):
    folder = simulate("fsdp=2", steps=3).write(tmp_path / "run")
    spoil(folder / FILE)
    diff(reference, folder).refused(*words)
    diff(folder, reference).refused(*words)
    assert program("inspect", folder).returncode == 2


def test_steps_of_two_runs_are_refused(reference):
    run = simulate("ddp=2", steps=2).set(run="first").set(step=1, run="second")
    diff(reference, run).refused("step1.rank0", "the run")
