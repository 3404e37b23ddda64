"""Two stages that send and receive by themselves, with no mesh: nothing says what the ranks are."""

import torch
import torch.distributed as dist
from common import RANK, RANKS
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
model, batches = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4))), torch.randn(3, 8, 16)
model = model[2 * RANK : 2 * RANK + 2] if RANKS > 1 else model
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in batches:
    if RANKS == 1:
        model(x).square().mean().backward()
    elif RANK == 0:
        y, gradient = model(x), torch.empty_like(x)
        dist.send(y.detach(), 1)
        dist.recv(gradient, 1)
        y.backward(gradient)
    else:
        dist.recv(x, 0)
        x = x.clone().requires_grad_()
        model(x).square().mean().backward()
        dist.send(x.grad, 0)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
