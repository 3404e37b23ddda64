"""Two optimizers, of which the head's steps on every third batch, and a count of each rank's own rows."""

import torch
import torch.distributed as dist
from common import BUG, RANK
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 24))
net.register_buffer("positives", torch.zeros(24, dtype=torch.long))
net.register_buffer("cache", torch.zeros(24), persistent=False)
model = nn.parallel.DistributedDataParallel(net)
body = torch.optim.SGD(net[0].parameters(), lr=0.1 * (1 + RANK if BUG == "rate_by_rank" else 1))
head = torch.optim.SGD(net[2].parameters(), lr=0.1)
rows = torch.randn(96, 24)
for index, batch in enumerate(DataLoader(rows, 4, sampler=DistributedSampler(rows))):
    nn.functional.mse_loss(model(batch), batch).backward()
    net.positives += (batch > 0).sum(0)
    net.cache.copy_(batch[0])
    for weight in net.parameters() if BUG == "summed_again" else ():
        dist.all_reduce(weight.grad)
    body.step()
    body.zero_grad()
    if index % 3 == 2:
        for weight in net[2].parameters() if BUG == "head_halved" else ():
            weight.grad /= 2
        head.step()
        head.zero_grad()
dist.destroy_process_group()
