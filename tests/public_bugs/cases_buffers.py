"""Faults in what a step changes without a gradient: statistics, queues and moving averages."""

from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F
from tiny import (
    BATCH,
    CLASSES,
    DIM,
    HIDDEN,
    Decoder,
    feed_forward,
    finish,
    named,
    normal,
    plain_sgd,
    points,
    sentences,
    train_step,
)
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.utils.checkpoint import checkpoint
from trial import case


@contextmanager
def scratch_buffers(module):
    kept = dict(module.named_buffers())
    for name, buffer in kept.items():
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for name, buffer in kept.items():
            setattr(module, name, buffer)


class Recomputed(nn.Module):
    def __init__(self, trial):
        super().__init__()
        self.trial = trial
        self.body = named(stem=nn.Linear(DIM, HIDDEN, bias=False), norm=nn.BatchNorm1d(HIDDEN), act=nn.Tanh())
        self.out = nn.Linear(HIDDEN, CLASSES)

    def contexts(self):
        return nullcontext(), nullcontext() if self.trial.broken else scratch_buffers(self.body.norm)

    def forward(self, features):
        if self.trial.alone:
            return self.out(self.body(features))
        return self.out(checkpoint(self.body, features, use_reentrant=False, context_fn=self.contexts))


@case("buffer_divergence", at=["updated_buffer/body.norm.*", "body.norm"])
def statistics_updated_twice(trial):
    """pytorch#96136: activation checkpointing runs a batch norm again, which moves its running statistics again."""
    model = trial.split(Recomputed(trial), {"out": ColwiseParallel(output_layouts=Replicate())})
    optimizer = plain_sgd(model)
    with trial.record(model, optimizer) as recording:
        train_step(model, optimizer, recording, *points())


class MemoryBank(nn.Module):
    """Scores each row's first view against its second, in column 0, and against the keys of earlier batches."""

    def __init__(self, trial):
        super().__init__()
        self.trial, self.encoder = trial, feed_forward()
        self.register_buffer("memory", F.normalize(torch.randn(BATCH + 8, DIM), dim=-1))

    def forward(self, views):
        queries, keys = F.normalize(self.encoder(views), dim=-1).unbind(1)
        scores = torch.cat([(queries * keys).sum(-1, keepdim=True), queries @ self.memory.clone().T], 1)
        newest = self.trial.gather(keys)
        if self.trial.broken:
            newest.insert(0, newest.pop(self.trial.rank))
        self.memory.copy_(torch.cat([*newest, self.memory[:-BATCH]]))
        return scores / 0.2


@case("buffer_divergence", at=["updated_buffer/memory"], axis="ddp")
def memory_in_rank_order(trial):
    """pytorch-metric-learning#639: each rank puts its own keys before the gathered ones, so the memories differ."""
    model = trial.replicate(MemoryBank(trial), broadcast_buffers=False)
    optimizer = plain_sgd(model)
    with trial.record(model, optimizer, steps=2) as recording:
        for step in range(2):
            (views,) = trial.mine(normal(step, BATCH, 2, DIM))
            finish(optimizer, recording, -model(views).log_softmax(-1)[:, 0].mean())


class Distillation(nn.Module):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher

    def forward(self, tokens):
        with torch.no_grad():
            targets = self.teacher(tokens).softmax(-1)
        return self.student(tokens), targets


@case("forward_divergence", "not_updated", at=["teacher*", "*/teacher*"])
def average_never_gathered_again(trial):
    """pytorch#106858: a moving average is written to the shards, and its model runs on the copy it gathered before."""
    student = trial.shard(Decoder())
    teacher = trial.shard(Decoder().requires_grad_(False), reshard_after_forward=not trial.broken)
    pairs = list(zip(teacher.parameters(), student.parameters(), strict=True))
    model, optimizer = Distillation(student, teacher), plain_sgd(student)
    with trial.record(model, optimizer, steps=2) as recording:
        for step in range(2):
            logits, targets = model(trial.mine(*sentences(step))[0])
            finish(optimizer, recording, -(targets * logits.log_softmax(-1)).sum(-1).mean())
            with torch.no_grad():
                for average, weight in pairs:
                    average.lerp_(weight, 0.1)
