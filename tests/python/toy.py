"""A small language model, its batches and a training loop, shared by the recorder's tests."""

import contextlib
from pathlib import Path

import torch
import torch.nn.functional as F
from gradparity.capture.reader import RankFile
from torch import nn

VOCAB, DIM, HIDDEN, ROWS, LENGTH = 37, 16, 22, 8, 8  # 37 and 22 make uneven shards
IGNORED = -100
MAX_NORM = 0.25


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(DIM)
        self.up = nn.Linear(DIM, HIDDEN)
        self.down = nn.Linear(HIDDEN, DIM)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCAB, DIM)
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(DIM, VOCAB, bias=False)
        self.register_buffer("gain", torch.linspace(0.5, 1.5, DIM))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(self.blocks(x * self.gain.to(x.dtype)))


def batch(step, index=0, count=1):
    """One of `count` shares of a step's rows. Rows differ in their number of labels."""
    generator = torch.Generator().manual_seed(step)
    text = torch.randint(VOCAB, (ROWS, LENGTH + 1), generator=generator)
    lengths = torch.randint(2, LENGTH + 1, (ROWS, 1), generator=generator)
    labels = text[:, 1:].masked_fill(torch.arange(LENGTH) >= lengths, IGNORED)
    return text[index::count, :-1], labels[index::count]


def token_loss(logits, labels, reduction="mean"):
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide.flatten(0, 1), labels.flatten(), reduction=reduction)


def replay_loss(model, inputs):
    return token_loss(model(inputs["tokens"]), inputs["labels"])


def loss_of(model, step=0):
    tokens, labels = batch(step)
    return token_loss(model(tokens), labels)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)


def clip(model):
    return nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, foreach=False)


def train(model, optimizer, log=None, *, steps=2, share=(0, 1), microbatches=1, sync=None, clip=clip, context=None):
    """A correct loop for a wrapper that averages over `share[1]` data ranks."""
    for step in range(steps):
        tokens, labels = batch(step, *share)
        terms = (batch(step)[1] != IGNORED).sum() / share[1]
        for index, (x, y) in enumerate(zip(tokens.chunk(microbatches), labels.chunk(microbatches), strict=True)):
            with context(index == microbatches - 1) if context else contextlib.nullcontext():
                loss = token_loss(model(x), y, "sum") / terms
                loss.backward()
            if log:
                log(loss=loss, tokens=(y != IGNORED).sum(), labels=y)
        if sync:
            sync(model)
        if clip:
            clip(model)
        optimizer.step()
        optimizer.zero_grad()


def read(folder, step=0, rank=0):
    return RankFile.open(Path(folder) / f"step{step}.rank{rank}.safetensors")


def value(file, key):
    (entry,) = file.entries[key]
    return file.load(entry) * entry["scale"] if "scale" in entry else file.load(entry)


def kinds(file):
    return {key.partition("/")[0] for key in file.entries}
