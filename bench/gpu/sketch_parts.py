"""Sketches of tensors on a GPU: their values, and the memory and the time that they take."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from host import Host, Result

MOST_EXTRA_MIB = 64


def sketches(host: Host, scratch: Path) -> Iterator[Result]:
    if not host.gpus:
        yield Result("sketches on a GPU", "not run", "there is none")
        return
    yield same_as_on_the_cpu()
    yield memory(scratch)
    yield cost(scratch)


def same_as_on_the_cpu() -> Result:
    import torch
    from gradparity.capture.layout import Layout
    from gradparity.capture.sketch import sketches_of

    whole = torch.randn(3001, 1777, generator=torch.Generator().manual_seed(0))
    whole[5, 900], whole[6, 901] = torch.nan, torch.inf
    every = Layout.whole(whole.shape)
    blocks = [(whole, every), (whole[:, 800:1300], every.with_dim(1, (range(800, 1300),), 1777))]
    furthest, agree = 0.0, True
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        for values, layout in blocks:
            (ours,), (theirs,) = (sketches_of(values.to(device, dtype), layout) for device in ("cuda", "cpu"))
            furthest = max(furthest, float((ours.values - theirs.values).norm() / theirs.values.norm()))
            agree &= all(
                ours.fields["sketch"][name] == theirs.fields["sketch"][name] for name in ("peak", "nans", "infinities")
            )
    status: Any = "ok" if agree and furthest < 1e-6 else "failed"
    return Result("cuda: a sketch is the one that the CPU makes", status, f"{furthest:.1e} apart")


def recorded(folder: Path, model: Any, optimizer: Any) -> contextlib.AbstractContextManager:
    import gradparity

    return gradparity.record(folder, model, optimizer, sketch=True)


def stepper(model: Any, optimizer: Any, loss: Callable[[], Any]) -> Callable[[], None]:
    import torch

    def step() -> None:
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def memory(scratch: Path) -> Result:
    """The fused optimizer needs nothing of its own, which could hide what the recorder needs."""
    import torch

    model = torch.nn.Linear(1 << 14, 1 << 14, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rows = torch.randn(4, 1 << 14, device="cuda")
    step = stepper(model, optimizer, lambda: model(rows).square().mean())
    peaks = []
    for context in (contextlib.nullcontext(), contextlib.nullcontext(), recorded(scratch / "memory", model, optimizer)):
        torch.cuda.reset_peak_memory_stats()
        with context:
            step()
        peaks.append(torch.cuda.max_memory_allocated())
    extra = (peaks[2] - peaks[1]) / 2**20
    status: Any = "ok" if extra <= MOST_EXTRA_MIB else "failed"
    return Result("cuda: the recorder's own memory, beside a weight of 1 GiB", status, f"{extra:.0f} MiB")


def cost(scratch: Path) -> Result:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(50257, (4, 128), device="cuda")
    step = stepper(model, optimizer, lambda: model(tokens, labels=tokens).loss)

    def seconds(context: contextlib.AbstractContextManager) -> float:
        start = time.perf_counter()
        with context:
            step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    pairs = [
        (seconds(contextlib.nullcontext()), seconds(recorded(scratch / f"cost{i}", model, optimizer))) for i in range(5)
    ]
    plain, sketched = (statistics.median(times) for times in zip(*pairs, strict=True))
    return Result("cuda: a step of distilgpt2's shape", "ok", f"{plain:.3f} s plain, {sketched:.3f} s with sketches")
