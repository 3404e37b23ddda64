"""A hand-written DDP loop with dropout. Each argument turns on a habit of such loops, or a fault."""

import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

HABITS = set(sys.argv[1:])
dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
ACCUMULATION = 4 // RANKS if "accumulates" in HABITS else 2 if "mean_of_means" in HABITS else 1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 24), nn.Linear(24, 50)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(24, 24), nn.Dropout(0.2), nn.Tanh()) for _ in range(2))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return self.head(x)


def collate(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left" if "left" in HABITS else "right")


def batches():
    if "drawn" in HABITS:
        while True:
            yield torch.randint(1, 50, (3, 12))
    while "python_rows" in HABITS:
        yield torch.tensor([[random.randrange(1, 50) for _ in range(12)] for _ in range(3)])
    rows = [torch.randint(1, 50, (4 + index * 7 % 23,)) for index in range(120)]
    yield from DataLoader(
        rows, 3, sampler=DistributedSampler(rows), collate_fn=collate, num_workers=int("workers" in HABITS)
    )


def save(step):
    torch.save(model.state_dict(), "last.pt")
    Path(f"saves/{step}").mkdir(parents=True)
    Path(f"saves/{step}/notes.new").write_text("new")
    os.replace(f"saves/{step}/notes.new", "notes.txt")
    Path("settings.txt").write_text("new")
    shutil.rmtree("saves/old", ignore_errors=True)


model = nn.parallel.DistributedDataParallel(Model())  # with no seed
temperature = torch.ones((), requires_grad="temperature" in HABITS)
weights = [*model.parameters(), *([temperature] if temperature.requires_grad else [])]
trained = weights[1:] if "forgets_one" in HABITS else weights
optimizer = torch.optim.AdamW(trained, lr=1e-3 * (RANK + 1 if "own_rates" in HABITS else RANKS))
warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step > 2 or "warm_up" not in HABITS))
if "children" in HABITS:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"], start_new_session=True)

for index, tokens in enumerate(batches()):
    logits, labels = model(tokens) / temperature, tokens.masked_fill(tokens == 0, -100).flatten()
    if "raises" in HABITS and index == RANK == 1:
        print("the last words of the job")
        raise ValueError(f"a bad batch: {logits[:2, :2, :4]}")
    if "mean_of_means" in HABITS:
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels) / ACCUMULATION
    else:
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels, reduction="sum") / ACCUMULATION / len(tokens)
    (loss * (RANKS if "too_large" in HABITS else 1)).backward()
    if (index + 1) % ACCUMULATION == 0 and "never_steps" not in HABITS:
        if "synced" in HABITS:
            dist.all_reduce(temperature.grad.div_(RANKS))
        optimizer.step()
        warm_up.step()
        optimizer.zero_grad()
        if "saves" in HABITS and RANK == 0:
            save(index)
