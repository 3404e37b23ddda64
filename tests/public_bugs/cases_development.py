"""The development set: reports that the judge's rules were written against, and which are totalled apart."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tiny import (
    BATCH,
    CLASSES,
    DIM,
    HIDDEN,
    WORDS,
    Decoder,
    SumOverRanks,
    cross_entropy,
    finish,
    named,
    normal,
    plain_sgd,
    sentences,
    train_step,
)
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel
from trial import case


class LocalExpert(nn.Module):
    """Holds its weights as DTensors, and computes on the local parts."""

    def __init__(self, trial):
        super().__init__()
        self.trial, self.mesh = trial, None if trial.alone else trial.mesh("tp")
        for name, dim, shape in (("first", 1, (DIM, HIDDEN)), ("second", 0, (HIDDEN, DIM))):
            weight = torch.randn(shape) * shape[0] ** -0.5
            weight = weight if trial.alone else distribute_tensor(weight, self.mesh, [Shard(dim)])
            self.register_parameter(name, nn.Parameter(weight))

    def forward(self, hidden):
        if self.trial.alone:
            return F.silu(hidden @ self.first) @ self.second
        hidden = DTensor.from_local(hidden, self.mesh, [Replicate()])
        local = hidden.to_local() if self.trial.broken else hidden.to_local(grad_placements=[Partial()])
        return SumOverRanks.apply(F.silu(local @ self.first.to_local()) @ self.second.to_local(), self.trial)


@case("missing_sync", "backward_divergence", at=["*layers.1.norm*", "*layers.1.mlp*"], axis="tp")
def local_input_gradient(trial):
    """torchtitan#1805: the experts' input leaves its DTensor with no word that its gradient will be partial."""
    model = Decoder(lambda: LocalExpert(trial))
    optimizer = plain_sgd(model)
    with trial.record(model, optimizer) as recording:
        train_step(model, optimizer, recording, *sentences())


@case("missing_sync", axis="ddp")
def sync_requested_too_late(trial):
    """build-nanogpt#30: the last microbatch asks DDP to reduce after its forward pass, when DDP has already decided."""
    model = trial.replicate(Decoder())
    optimizer = plain_sgd(model)
    with trial.record(model, optimizer) as recording:
        for micro, last in enumerate([False, False, True]):
            tokens, labels = trial.mine(*sentences(micro, rows=8))
            if not trial.broken:
                model.require_backward_grad_sync = last
            loss = cross_entropy(model(tokens), labels) / 3
            if trial.broken:
                model.require_backward_grad_sync = last
            loss.backward()
            recording.log(loss=loss, labels=labels)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@case("wrong_update", "structure", at=["*/idle.*"])
def unused_weight_decays(trial):
    """pytorch#28294: DDP gave zeros to a weight that no rank had used, and the optimizer then decayed it."""
    decoder = Decoder()
    decoder.idle = nn.Linear(DIM, CLASSES)
    model = trial.replicate(decoder, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, weight_decay=0.05)
    tokens, labels = trial.mine(*sentences())
    with trial.record(model, optimizer) as recording:
        loss = cross_entropy(model(tokens), labels)
        loss.backward()
        recording.log(loss=loss, labels=labels)
        if trial.broken:
            for weight in decoder.idle.parameters():
                weight.grad = torch.zeros_like(weight)
        optimizer.step()


@case("loss_computation", at=["loss"])
def whitened_over_half_the_ranks(trial):
    """slime#2235: the advantages' mean and variance come from a group that has only part of the batch."""
    model = trial.shard(Decoder())
    optimizer = plain_sgd(model)
    tokens, actions, rewards = trial.mine(*sentences(), normal(5, BATCH))
    group, _ = dist.new_subgroups(trial.world // 2) if trial.broken else (None, None)
    with trial.record(model, optimizer) as recording:
        moments = trial.sum(torch.stack([torch.ones_like(rewards), rewards, rewards.square()]).sum(1), group)
        _, mean, square = moments / moments[0]
        advantages = (rewards - mean) / (square - mean.square()).sqrt()
        chosen = model(tokens).log_softmax(-1).gather(-1, actions[..., None])
        loss = -(advantages[:, None, None] * chosen).mean()
        finish(optimizer, recording, loss, tokens=actions.numel(), actions=actions, rewards=rewards)


@case("loss_computation", at=["loss"], axis="tp")
def smoothed_over_local_words(trial):
    """Megatron-LM#737: label smoothing averages over the words of one rank, and not over the vocabulary."""
    model = trial.split(Decoder(), {"out": ColwiseParallel()})
    optimizer = plain_sgd(model)
    tokens, labels = sentences()
    is_label = labels[..., None] == trial.mine(torch.arange(WORDS))[0]
    with trial.record(model, optimizer) as recording:
        logits = model(tokens)
        terms = torch.stack([logits.exp(), logits * is_label, logits / WORDS]).sum(-1)
        total, chosen, average = SumOverRanks.apply(terms, trial)
        smoothed = chosen.lerp(logits.mean(-1) if trial.broken else average, 0.1)
        finish(optimizer, recording, (total.log() - smoothed).mean(), labels=labels)


class Codebook(nn.Module):
    def __init__(self, trial):
        super().__init__()
        self.trial = trial
        self.register_buffer("usage", torch.ones(CLASSES))
        self.register_buffer("mass", torch.randn(CLASSES, DIM))

    def forward(self, hidden):
        codes, rows = self.mass / self.usage[:, None], hidden.detach().flatten(0, 1)
        picks = (rows[:, None] - codes).square().sum(-1).argmin(-1)
        usage = picks.bincount(minlength=CLASSES).float()
        mass = torch.zeros_like(codes).index_add_(0, picks, rows)
        if not self.trial.broken:
            usage, mass = self.trial.sum(usage), self.trial.sum(mass)
        self.usage.mul_(0.98).add_(usage, alpha=0.02)
        self.mass.mul_(0.98).add_(mass, alpha=0.02)
        return codes[picks].view_as(hidden) + (hidden - hidden.detach())


@case("buffer_divergence", at=["*codebook*"])
def codebook_from_local_rows(trial):
    """espnet#6284: each rank moves the codebook by its own rows, and DDP then copies the first rank's to all."""
    model = trial.replicate(named(words=nn.Embedding(WORDS, DIM), codebook=Codebook(trial), out=nn.Linear(DIM, WORDS)))
    optimizer = plain_sgd(model)
    with trial.record(model, optimizer, steps=2) as recording:
        for step in range(2):
            train_step(model, optimizer, recording, *trial.mine(*sentences(step)))


@case("wrong_accumulation", at=["grad/*"])
def sum_divided_every_round(trial):
    """torchtitan#1732: a round ends by dividing the gradients by its microbatches, the earlier rounds' included."""
    model = trial.shard(Decoder())
    optimizer = plain_sgd(model)
    with trial.record(model, optimizer) as recording:
        for seeds in ((0, 1), (2, 3), (4, 5)):
            for seed in seeds:
                tokens, labels = trial.mine(*sentences(seed, rows=4))
                loss = cross_entropy(model(tokens), labels)
                (loss / (3 if trial.broken else 6)).backward()
                recording.log(loss=loss, labels=labels)
            if trial.broken:
                for weight in model.parameters():
                    weight.grad /= len(seeds)
        optimizer.step()


@case("cast_mismatch", at=["param/*", "updated/*"], rounding=0.1)
def sharded_without_masters(trial):
    """accelerate#2674: weights that were loaded in bf16 stay so under FSDP, where a small step leaves them unmoved."""
    model = Decoder().bfloat16().to(torch.bfloat16 if trial.broken else torch.float32)
    trial.shard(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32))
    optimizer = plain_sgd(model, lr=0.02)
    tokens, labels = trial.mine(*sentences())
    # The policy and autocast give some outputs different types, which is beside the point here.
    with trial.record(model, optimizer, activations=False) as recording:
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(tokens)
        finish(optimizer, recording, cross_entropy(logits, labels), labels=labels)
