"""What a job meets on a GPU, with a CPU's tensors: on_a_gpu.py WHAT."""

import _thread
import json
import os
import sys
import threading

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

WHAT = sys.argv[1]
dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.Linear(32, 1))
rows = torch.randn(256, 8)
torch.manual_seed(1 + dist.get_rank())


def tunes(graph, _):
    """As Inductor does where its cache misses, which the reference's does not."""
    if dist.get_world_size() > 1:
        with torch.random.fork_rng():
            torch.randn(4, 32)
    return graph.forward


def pin_memory():
    source, target = torch.zeros(1 << 16), torch.zeros(1 << 16)
    while True:
        target.copy_(source)


def in_a_device_thread(_):
    """Autograd runs a framework's hooks there, so the user has no line on the stack."""
    framework = {"dist": dist, "torch": torch, "done": threading.Event()}
    source = "def reduce(): dist.all_reduce(torch.ones(7)); done.set()"
    exec(compile(source, "/site-packages/engine.py", "exec"), framework)
    _thread.start_new_thread(framework["reduce"], ())  # which `threading` knows nothing of, as of autograd's own
    framework["done"].wait()


if WHAT == "device_thread":
    model[0].weight.register_post_accumulate_grad_hook(in_a_device_thread)
if WHAT == "tuning":
    model = torch.compile(model, backend=tunes)
if WHAT == "graphed_callable":  # which without CUDA raises
    model = torch.cuda.make_graphed_callables(model, (rows[:4],))
if WHAT == "one_card":
    seen = [None] * dist.get_world_size()
    dist.all_gather_object(
        seen, [os.environ.get(name) for name in ("LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "NCCL_HOSTID")]
    )
    assert {tuple(each[:2]) for each in seen} == {("0", "5")} and len({each[2] for each in seen}) == len(seen), (
        json.dumps(seen)
    )
pinning = threading.Thread(target=pin_memory, daemon=True)
if WHAT == "pinning":
    pinning.start()
net, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
for step, batch in enumerate(DataLoader(rows, 4, sampler=DistributedSampler(rows))):
    if WHAT == "own_graph" and step == 1:
        torch.cuda.is_current_stream_capturing = lambda: True
    net(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    assert pinning.is_alive() or WHAT != "pinning"
