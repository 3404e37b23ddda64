"""Faults in mixed precision: loss scalers, master weights, casts and rounding."""

import torch
import torch.nn.functional as F
from tiny import (
    BATCH,
    DIM,
    WORDS,
    Decoder,
    cross_entropy,
    feed_forward,
    finish,
    named,
    normal,
    plain_sgd,
    rng,
    sentences,
    train_step,
)
from torch import nn
from trial import case


@case("loss_scale_mismatch", axis="ddp")
def scalers_out_of_step(trial):
    """pytorch#136009: DDP averages gradients that carry different loss scales, and each rank takes out its own."""
    model = trial.replicate(Decoder())
    optimizer = plain_sgd(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=2048.0 if trial.broken and trial.rank == 2 else 1024.0)
    tokens, labels = trial.mine(*sentences())
    with trial.record(model, optimizer) as recording:
        loss = cross_entropy(model(tokens), labels)
        scaler.scale(loss).backward()
        recording.log(loss=loss, labels=labels)
        scaler.step(optimizer)
        scaler.update()


class MasterSGD(torch.optim.Optimizer):
    """Steps its own copies of the weights, and writes those to the model."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})
        self.take_masters()

    def take_masters(self):
        self.masters = [weight.detach().clone() for weight in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight, master in zip(group["params"], self.masters, strict=True):
            weight.copy_(master.sub_(weight.grad, alpha=group["lr"]))


@case("wrong_update", "initial_state", at=["updated/*", "state/*"])
def masters_from_before_loading(trial):
    """Megatron-LM#174: master weights are copied before a checkpoint is loaded, so the first step undoes the load."""
    decoder, pretrained = Decoder(), Decoder().state_dict()
    model = trial.replicate(decoder)
    optimizer = MasterSGD(model.parameters(), lr=0.2)
    decoder.load_state_dict(pretrained)
    if not trial.broken:
        optimizer.take_masters()
    with trial.record(model, optimizer) as recording:
        train_step(model, optimizer, recording, *trial.mine(*sentences()))


class Sinusoids(nn.Module):
    def forward(self, timesteps):
        angles = timesteps.float()[:, None] * torch.logspace(0, -2, DIM // 2)
        return torch.cat([angles.sin(), angles.cos()], -1)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.clock, self.mlp = Sinusoids(), feed_forward()

    def forward(self, latents, timesteps):
        return self.mlp(latents + self.clock(timesteps))


@case("cast_mismatch", at=["input/timesteps", "clock", "*/clock"], rounding=0.02)
def timesteps_in_bf16(trial):
    """DiffSynth-Studio#1025: timesteps of up to 1000 are cast to bf16 before their embedding, which moves them."""
    model = trial.replicate(Denoiser())
    optimizer = plain_sgd(model)
    timesteps = 1000 * torch.rand(BATCH, generator=rng(2))
    latents, noise, timesteps = trial.mine(normal(0, BATCH, DIM), normal(1, BATCH, DIM), timesteps)
    with trial.record(model, optimizer) as recording:
        with torch.autocast("cpu", torch.bfloat16):
            predicted = model(latents, timesteps.bfloat16() if trial.broken else timesteps)
        finish(optimizer, recording, F.mse_loss(predicted.float(), noise), noise=noise)


class RoundingSGD(torch.optim.Optimizer):
    """Keeps bf16 weights, and rounds each new value up or down at random, so that small steps count on average."""

    def __init__(self, weights, lr, generator):
        super().__init__(weights, {"lr": lr})
        self.generator = generator

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            bits = (weight.float() - group["lr"] * weight.grad.float()).view(torch.int32)
            bits += torch.randint(1 << 16, weight.shape, dtype=torch.int32, generator=self.generator)
            weight.copy_((bits >> 16 << 16).view(torch.float32))


@case("wrong_update", at=["updated/*"], axis="ddp", rounding=0.2)
def rounding_drawn_per_rank(trial):
    """Advanced_Optimizers#7: stochastic rounding draws from each rank's own generator, so the replicas drift apart."""
    model = named(words=nn.Embedding(WORDS, DIM), mlp=feed_forward(), out=nn.Linear(DIM, WORDS, bias=False))
    model = trial.replicate(model.bfloat16())
    optimizer = RoundingSGD(model.parameters(), 0.2, rng(50 + trial.rank if trial.broken else 50))
    with trial.record(model, optimizer) as recording:
        train_step(model, optimizer, recording, *trial.mine(*sentences()))
