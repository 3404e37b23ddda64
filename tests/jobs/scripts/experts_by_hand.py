"""Experts that are dealt out by hand, and a router whose bias follows their load after each update."""

import torch
import torch.distributed as dist
from common import BUG, RANK, RANKS, VOCAB
from torch import nn
from torch.distributed.nn.functional import all_to_all_single

WIDTH, EXPERTS = 16, 8
EACH = EXPERTS // RANKS


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.router, self.head = (
            nn.Embedding(VOCAB, WIDTH),
            nn.Linear(WIDTH, EXPERTS),
            nn.Linear(WIDTH, VOCAB),
        )
        every = [nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS)]
        first = 0 if BUG == "renumbered" else RANK * EACH
        self.experts = nn.ModuleDict({str(first + index): every[RANK * EACH + index] for index in range(EACH)})
        self.register_buffer("bias", torch.zeros(EXPERTS))

    def forward(self, tokens):
        x = self.embed(tokens).flatten(0, 1)
        scores = self.router(x).sigmoid()
        chosen = (scores + self.bias).topk(1).indices
        order, self.load = chosen.flatten().argsort(stable=True), chosen.flatten().bincount(minlength=EXPERTS)
        arriving = torch.empty_like(self.load)
        dist.all_to_all_single(arriving, self.load)
        out, back = (counts.view(RANKS, EACH).sum(1).tolist() for counts in (self.load, arriving))
        rows = all_to_all_single(x.new_empty(sum(back), WIDTH), x[order], back, out)
        experts = list(self.experts.values()) * RANKS
        rows = torch.cat([expert(own) for expert, own in zip(experts, rows.split(arriving.tolist()), strict=True)])
        rows = all_to_all_single(torch.empty_like(x), rows, out, back)
        return self.head(x + rows[order.argsort()] * scores.gather(1, chosen)).unflatten(0, tokens.shape)


dist.init_process_group("gloo")
torch.manual_seed(0)
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randint(VOCAB, (3, 8, 17), generator=torch.Generator().manual_seed(1)):
    own = batch.chunk(RANKS)[RANK]
    (nn.functional.cross_entropy(model(own[:, :-1]).flatten(0, 1), own[:, 1:].flatten()) / RANKS).backward()
    for name, weight in model.named_parameters():
        if not name.startswith("experts"):
            dist.all_reduce(weight.grad)
    optimizer.step()
    optimizer.zero_grad()
    if BUG != "own_load":
        dist.all_reduce(model.load)
    model.bias += 1e-3 * (model.load.float().mean() - model.load).sign()
dist.destroy_process_group()
