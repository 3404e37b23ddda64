"""A few weights, and 200 MiB of activations and their gradients in each step."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
blocks = (nn.Conv2d(3 if index == 0 else 16, 16, 1) for index in range(5))
model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.randn(2, 3, 224, 224)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
