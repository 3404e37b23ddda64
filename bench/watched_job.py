"""A DDP job that prints how long its loop took and its peak memory: watched_job.py STEPS ROWS."""

import json
import resource
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

steps, rows = map(int, sys.argv[1:])
dist.init_process_group("gloo")
layers = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
seconds, peaks = [], []
for step in range(steps):
    start = time.perf_counter()
    inputs = torch.randn(rows, 16, 128)
    (model(inputs) - inputs.flip(1)).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    seconds.append(time.perf_counter() - start)
    if step in (steps // 10, steps - 1):
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
if dist.get_rank() == 0:
    with open("job.json", "w") as file:
        json.dump({"seconds": seconds, "peaks": peaks}, file)
dist.destroy_process_group()
