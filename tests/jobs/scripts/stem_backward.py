"""A DDP loop whose stem, which is none of the model's blocks, has a wrong backward pass on several ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")


class Swish(nn.Module):
    def forward(self, x):
        gate = x.sigmoid()
        return x * (gate.detach() if dist.get_world_size() > 1 else gate)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.stem, self.head = nn.Embedding(50, 24), Swish(), nn.Linear(24, 50)
        self.blocks = nn.ModuleList(nn.Linear(24, 24) for _ in range(2))

    def forward(self, tokens):
        x = self.stem(self.embed(tokens))
        for block in self.blocks:
            x = x + block(x).tanh()
        return self.head(x)


model = nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rows = torch.randint(50, (60, 12), generator=torch.Generator().manual_seed(0))
for tokens in DataLoader(rows, 3, sampler=DistributedSampler(rows)):
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
