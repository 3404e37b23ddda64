"""Faults between the model's output and the loss."""

import torch
import torch.nn.functional as F
from tiny import (
    BATCH,
    DIM,
    TOKENS,
    WORDS,
    Decoder,
    SumOverRanks,
    cross_entropy,
    feed_forward,
    finish,
    normal,
    plain_sgd,
    sentences,
)
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel
from trial import case


class GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, trial):
        ctx.trial = trial
        return torch.cat(trial.gather(rows))

    @staticmethod
    def backward(ctx, gradient):
        trial = ctx.trial
        return *trial.mine(gradient if trial.broken else trial.sum(gradient)), None


@case("loss_computation", at=["loss"])
def gather_drops_gradient(trial):
    """lightly#1528: a contrastive loss gathers its keys, which get no gradient from the other ranks' queries."""
    model = trial.replicate(feed_forward())
    optimizer = plain_sgd(model)
    views, partners = trial.mine(normal(0, BATCH, 2, DIM), torch.arange(BATCH))
    with trial.record(model, optimizer) as recording:
        queries, keys = F.normalize(model(views), dim=-1).unbind(1)
        finish(optimizer, recording, cross_entropy(queries @ GatherRows.apply(keys, trial).T / 0.2, partners))


class SplitLogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, trial):
        result = logits - trial.sum(logits.exp().sum(-1, keepdim=True)).log()
        ctx.trial = trial
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        if ctx.trial.broken:
            return gradient, None
        return gradient - ctx.saved_tensors[0].exp() * ctx.trial.sum(gradient.sum(-1, keepdim=True)), None


@case("loss_computation", at=["loss"])
def log_softmax_without_jacobian(trial):
    """pytorch#190746: a split log-softmax leaves its Jacobian to cross-entropy, so any other loss goes without."""
    model = trial.split(Decoder(), {"out": ColwiseParallel()})
    optimizer = plain_sgd(model)
    tokens, _ = sentences()
    targets = normal(1, BATCH, TOKENS, WORDS).softmax(-1)
    with trial.record(model, optimizer) as recording:
        terms = SplitLogSoftmax.apply(model(tokens), trial) * targets.chunk(trial.world, -1)[trial.rank]
        finish(optimizer, recording, -SumOverRanks.apply(terms.sum(-1), trial).mean(), targets=targets)


@case("loss_computation", at=["loss"])
def whole_logits_in_split_loss(trial):
    """Megatron-LM#7452, item 2: gathered logits reach a loss that expects shards, so each word counts tp times."""
    head = ColwiseParallel(output_layouts=Replicate()) if trial.broken else ColwiseParallel()
    model = trial.split(Decoder(), {"out": head})
    optimizer = plain_sgd(model)
    tokens, labels = sentences()
    with trial.record(model, optimizer) as recording:
        logits = model(tokens)
        words = torch.arange(logits.size(-1)) + trial.rank * logits.size(-1)
        chosen = SumOverRanks.apply((logits * (words == labels[..., None])).sum(-1), trial)
        total = SumOverRanks.apply(logits.exp().sum(-1), trial)
        finish(optimizer, recording, (total.log() - chosen).mean(), labels=labels)
