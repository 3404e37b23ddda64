"""The CUDA kernel of the sketch: its own source on the host, and NVRTC on it where that is installed."""

import ctypes
import os
import shutil
from pathlib import Path

import gradparity
import pytest
import torch
from gradparity.capture import cuda_kernel, fold, sketch, writer

CPU = torch.device("cpu")


def on_host(grid, threads, arguments):
    library = ctypes.CDLL(str(Path(os.environ["GRADPARITY_PROGRAM"]).parents[1] / "tests" / "kernel_on_host.so"))
    library.launch(*grid, threads, (ctypes.c_int64 * len(arguments))(*arguments))


def test_it_meets_the_test_vector_and_a_wrong_one_does_not():
    assert fold._verified(on_host, CPU) is on_host
    with pytest.raises(OSError, match="test vector"):
        fold._verified(lambda grid, threads, a: on_host(grid, threads, [*a[:2], a[2] - 1, *a[3:]]), CPU)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("shape", "offset", "extent"),
    [((1001, 333), (0, 0), (1001, 333)), ((700, 1777), (5, 800), (600, 501)), ((1 << 42,), (1 << 41,), (3,))],
)
def test_it_gives_the_sums_of_the_cpu_s_loop(monkeypatch, dtype, shape, offset, extent):
    values = torch.randn(extent, generator=torch.Generator().manual_seed(0)).to(dtype)
    values.view(-1)[:2] = torch.tensor([torch.nan, -torch.inf])
    expected = fold.fold(values, place := fold.Place(shape, offset, extent))
    monkeypatch.setattr(fold, "_kernel_on", lambda _: on_host)
    torch.testing.assert_close(fold.fold(values, place), expected, rtol=1e-12, atol=1e-11)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)])
def test_nvrtc_compiles_it(capability):
    toolkit = Path(shutil.which("nvcc") or "/none/bin/nvcc").resolve().parents[1]
    if not (libraries := sorted(toolkit.glob("lib*/libnvrtc.so.1[3-9]"))):
        pytest.skip("no CUDA toolkit of release 13 or later is installed")
    assert cuda_kernel.compile_for(ctypes.CDLL(str(libraries[0])), capability).startswith(b"\x7fELF")


def test_a_step_s_sketches_leave_their_device_in_one_copy(tmp_path, monkeypatch):
    copies = []
    monkeypatch.setattr(writer, "fetch", lambda folded: copies.append(len(folded)) or sketch.fetch(folded))
    model = torch.nn.Sequential(*(torch.nn.Linear(30, 30, bias=False) for _ in range(20)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradparity.record(tmp_path, model, optimizer, sketch=True):
        model(torch.ones(2, 30)).sum().backward()
        optimizer.step()
    assert copies == [20 * len(["param", "contribution", "grad", "clipped", "updated"])]
