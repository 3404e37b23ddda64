"""The cases' small models and batches."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

BATCH, TOKENS, WORDS, DIM, HIDDEN, CLASSES = 24, 6, 40, 16, 48, 8


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


def feed_forward():
    return named(up=nn.Linear(DIM, HIDDEN, bias=False), act=nn.SiLU(), down=nn.Linear(HIDDEN, DIM, bias=False))


class Layer(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(DIM, eps=1e-6), mlp

    def forward(self, hidden):
        return hidden + self.mlp(self.norm(hidden))


class Decoder(nn.Module):
    def __init__(self, mlp=feed_forward):
        super().__init__()
        self.words = nn.Embedding(WORDS, DIM)
        self.layers = nn.ModuleList(Layer(mlp()) for _ in range(2))
        self.out = nn.Linear(DIM, WORDS, bias=False)

    def forward(self, tokens):
        hidden = self.words(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.out(hidden)


class SumOverRanks(torch.autograd.Function):
    """Adds up the ranks' terms of a value that every rank then uses alike, so its gradient needs no reduction."""

    @staticmethod
    def forward(ctx, term, trial):
        return trial.sum(term)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def rng(seed):
    return torch.Generator().manual_seed(1000 + seed)


def normal(seed, *shape):
    return torch.randn(shape, generator=rng(seed))


def sentences(seed=0, rows=BATCH):
    """Tokens and their labels, for all ranks together."""
    return torch.randint(WORDS, (2, rows, TOKENS), generator=rng(seed)).unbind()


def points():
    """Features and their classes, for all ranks together."""
    return normal(0, BATCH, DIM), torch.randint(CLASSES, (BATCH,), generator=rng(1))


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.float().flatten(0, -2), labels.flatten(), **options)


def plain_sgd(model, lr=0.2):
    return torch.optim.SGD(model.parameters(), lr=lr, foreach=False)


def finish(optimizer, recording, loss, **logged):
    """The rest of a step, once its loss is known."""
    loss.backward()
    if recording is not None:
        recording.log(loss=loss, **logged)
    optimizer.step()
    optimizer.zero_grad()


def train_step(model, optimizer, recording, inputs, labels):
    loss = cross_entropy(model(inputs), labels)
    finish(optimizer, recording, loss, labels=labels)
    return loss.detach()
