"""Faults in one module's forward or backward pass."""

import torch
import torch.nn.functional as F
from tiny import (
    BATCH,
    CLASSES,
    DIM,
    HIDDEN,
    Decoder,
    cross_entropy,
    finish,
    named,
    plain_sgd,
    points,
    sentences,
    train_step,
)
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from trial import case


class Standardise(torch.autograd.Function):
    """Batch normalisation over the rows of all ranks."""

    @staticmethod
    def forward(ctx, rows, trial):
        centred = rows - trial.sum(rows.sum(0)) / BATCH
        scale = (trial.sum(centred.square().sum(0)) / BATCH + 1e-5).rsqrt()
        ctx.trial = trial
        ctx.save_for_backward(centred * scale, scale)
        return centred * scale

    @staticmethod
    def backward(ctx, gradient):
        trial, (result, scale) = ctx.trial, ctx.saved_tensors
        terms = torch.stack([gradient, gradient * result])
        shift, slope = trial.sum(terms.mean(1) / trial.world if trial.broken else terms.sum(1) / BATCH)
        return (gradient - shift - result * slope) * scale, None


class SyncedNorm(nn.Module):
    def __init__(self, trial):
        super().__init__()
        self.trial, self.weight = trial, nn.Parameter(torch.ones(HIDDEN))

    def forward(self, rows):
        return Standardise.apply(rows, self.trial) * self.weight


@case("backward_divergence", at=["norm", "*/norm"])
def uneven_norm_backward(trial):
    """pytorch#36382: a synchronised batch norm weights ranks by their rows going forward, and equally going back."""
    stem, out = nn.Linear(DIM, HIDDEN, bias=False), nn.Linear(HIDDEN, CLASSES)
    model = trial.replicate(named(stem=stem, norm=SyncedNorm(trial), act=nn.Tanh(), out=out))
    optimizer = plain_sgd(model)
    features, labels = (part.split([BATCH] if trial.alone else [2, 4, 7, 11])[trial.rank] for part in points())
    with trial.record(model, optimizer) as recording:
        loss = cross_entropy(model(features), labels, reduction="sum") * trial.world / BATCH
        finish(optimizer, recording, loss, labels=labels)


class FusedGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(DIM, 2 * HIDDEN, bias=False), nn.Linear(HIDDEN, DIM, bias=False)

    def forward(self, hidden):
        gate, up = self.gate_up(hidden).chunk(2, -1)
        return self.down(F.silu(gate) * up)


@case("forward_divergence", at=["*layers.0.mlp*"])
def fused_projection_cut_evenly(trial):
    """NeMo Automodel#1324: a fused gate and up projection is cut into equal runs, so a rank pairs the wrong halves."""
    between = {} if trial.broken else {"output_layouts": Replicate()}
    plan = {
        "layers.*.mlp.gate_up": ColwiseParallel(**between),
        "layers.*.mlp.down": RowwiseParallel(input_layouts=between.get("output_layouts")),
    }
    model = trial.split(Decoder(FusedGate), plan)
    optimizer = plain_sgd(model)
    with trial.record(model, optimizer) as recording:
        train_step(model, optimizer, recording, *sentences())
