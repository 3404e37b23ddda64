"""A data-parallel loop whose arguments choose where its data comes from, what its loss is, and any fault."""

import copy
import itertools
import os
import random
import sys
import tempfile
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.nn import all_gather
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

HABITS = set(sys.argv[1:])
dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
VOCAB, WIDTH, ROWS, LENGTH, IGNORED = 64, 32, 4, 12, -100
TEXT = torch.randint(1, VOCAB, (240, LENGTH), generator=torch.Generator().manual_seed(0))


def on(*names):
    return not HABITS.isdisjoint(names)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x):
        y = self.norm(x)
        if on("hidden_draws"):
            y = y * torch.binomial(torch.ones_like(y), torch.full_like(y, 0.9)).detach()
        if on("float8"):
            scale = 448 / y.detach().abs().amax()
            y = y + ((y * scale).to(torch.float8_e4m3fn).to(y.dtype) / scale - y).detach()
        if on("centred"):
            y = y - y.mean(0)
        y = y[:, None]
        y = F.scaled_dot_product_attention(y, y, y, dropout_p=0.2 * on("dropout") * self.training, is_causal=True)
        return x + F.dropout(self.mlp(y[:, 0]), 0.2 * on("dropout"), self.training)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, tokens, labels=None):
        if on("fills_the_device") and len(tokens) > ROWS:
            raise torch.OutOfMemoryError("CUDA out of memory")
        x = tokens @ self.embed.weight if tokens.is_floating_point() else self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if on("recomputed") else block(x)
        logits = self.head(x).float()
        if labels is None:
            return logits
        count = (labels != IGNORED).sum()
        dist.all_reduce(count)
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return total / count * (1 if on("divided_twice") else RANKS)


class Averaged(nn.Module):
    """A home-made DDP."""

    def __init__(self, module):
        super().__init__()
        self.inner = module
        for weight in module.parameters():
            dist.broadcast(weight.data, 0)
            weight.register_post_accumulate_grad_hook(lambda own: dist.all_reduce(own.grad.div_(RANKS)))

    def forward(self, *inputs):
        return self.inner(*inputs)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(TEXT)


class EveryNth(IterableDataset):
    def __iter__(self):
        return itertools.islice(Stream(), RANK, None, RANKS)


def scattered():
    loader = iter(DataLoader(TEXT, ROWS * RANKS, shuffle=True)) if RANK == 0 else None
    while True:
        own = torch.empty(ROWS, LENGTH, dtype=torch.long)
        dist.scatter(own, list(next(loader).chunk(RANKS)) if loader else None)
        yield own


def mapped():
    with tempfile.TemporaryFile() as file:
        tokens = np.memmap(file, np.uint16, "w+", shape=TEXT.numel())
        tokens[:] = TEXT.flatten()
        draw = np.random.default_rng([int(os.environ.get("SEED", "1")), RANK, RANKS])  # one process draws other rows
        while True:
            starts = draw.integers(len(tokens) - LENGTH, size=ROWS)
            yield torch.from_numpy(np.stack([tokens[start : start + LENGTH] for start in starts]).astype(np.int64))


def generated():
    for prompts in DataLoader(TEXT[:, :4], ROWS, sampler=DistributedSampler(TEXT)):
        with torch.no_grad():
            for _ in range(random.randint(3, 8)):
                prompts = torch.cat([prompts, net(prompts)[:, -1].softmax(-1).multinomial(1)], 1)
        yield prompts


def batches():
    if on("stream"):
        return DataLoader(EveryNth() if RANKS > 1 else Stream(), ROWS)
    if on("python_rows"):
        return (TEXT[random.sample(range(len(TEXT)), ROWS)] for _ in itertools.count())
    if on("packed"):
        documents = [row[: 4 + index % 9] for index, row in enumerate(TEXT)]
        return DataLoader(
            documents, ROWS, sampler=DistributedSampler(TEXT), collate_fn=lambda all: torch.cat(all)[None]
        )
    for source in (scattered, mapped, generated):
        if on(source.__name__):
            return source()
    if on("tensor_parallel"):
        return DataLoader(TEXT, ROWS)
    if on("shared_out"):
        return (rows.chunk(RANKS)[RANK] for rows in TEXT.split(4 * ROWS))
    if on("named_size"):
        return DataLoader(TEXT, 2 * ROWS // RANKS, sampler=DistributedSampler(TEXT))
    rows = ROWS * (2 if on("cut") else 1)
    last_runs_out = on("join") and RANK == RANKS - 1 > 0
    return itertools.islice(DataLoader(TEXT, rows, sampler=DistributedSampler(TEXT)), 1 if last_runs_out else None)


def labels_of(tokens):
    labels = (tokens + 1) % VOCAB
    return labels.masked_fill(tokens % 3 == 0, IGNORED) if on("masked") else labels


def loss_of(tokens, count):
    labels = labels_of(tokens)
    if on("named_size"):
        tokens = tokens.view(2 * ROWS // RANKS, LENGTH)
    if on("inside"):
        return model(tokens, labels)
    if on("mixup"):
        share, order = np.random.beta(1, 1), torch.randperm(len(tokens))
        soft = F.one_hot(tokens, VOCAB).float()
        logits = model(torch.lerp(soft, soft[order], share)).flatten(0, 1)
        losses = [F.cross_entropy(logits, each.flatten()) for each in (labels, labels[order])]
        return (1 - share) * losses[0] + share * losses[1]
    if on("views"):
        views = [tokens[:, :8], tokens[:, 3:]]
        with torch.no_grad():
            targets = [teacher(view).mean(1).softmax(-1) for view in reversed(views)]
        return sum(F.cross_entropy(model(view).mean(1), target) for view, target in zip(views, targets, strict=True))
    if on("centred_inputs"):
        soft = F.one_hot(tokens, VOCAB).float()
        tokens = soft - soft.mean(0)
    logits = model(tokens)
    if on("contrastive"):
        own = logits.mean(1)
        everyone = torch.cat(all_gather(own.detach() if on("gather_without_gradient") else own)) if RANKS > 1 else own
        partners = (torch.arange(len(own)) + RANK * len(own)) ^ 1
        return F.cross_entropy(own @ everyone.T / 8, partners)
    if on("policy"):
        rewards = (tokens % 5).float().view(-1, 2, tokens.shape[1])
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten(0, 1)
        advantages = advantages / advantages.std() if on("normalised_by_rank") else advantages
        chosen = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        return -((chosen - chosen.detach()).exp() * advantages).mean()
    if on("root"):
        return (logits[..., 0] - labels / 8).square().mean().sqrt()
    if on("narrow_mean"):
        return logits.bfloat16().square().mean().float()
    if on("weights"):
        weights = (labels != IGNORED) / count * (RANKS if on("weights_times_ranks") else 1)
        return (F.cross_entropy(logits.transpose(1, 2), labels, reduction="none") * weights).sum()
    total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    if on("by_longest", "by_budget"):
        return total / (len(logits) * 25 if on("by_longest") else 100)
    if on("two_terms"):
        return total / count + 0.1 * logits.square().mean()
    return total * RANKS if on("sum") else total / (ROWS * LENGTH) if on("constant") else total / count


if on("tensor_parallel"):
    torch.manual_seed(0)  # the power varies with the weights
net = Model()  # the others have no seed
teacher = Model().eval().requires_grad_(False)
for weight in [*net.parameters(), *([] if on("own_teachers") else teacher.parameters())]:
    dist.broadcast(weight.data, 0)
if on("strong_backward") and RANKS > 1:
    strength = 1.08 if on("tensor_parallel") else 1.01
    net.blocks[1].mlp.register_forward_hook(lambda _, __, out: out.register_hook(lambda g: g * strength) and None)
if on("bias_on_each_rank") and RANKS > 1:
    net.blocks[1].mlp[2].register_forward_hook(lambda own, _, out: out + own.bias.detach())
if on("fsdp"):
    for part in (*net.blocks, net):
        model = fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
elif on("tensor_parallel"):
    plan = {"blocks.*.mlp.0": ColwiseParallel(), "blocks.*.mlp.2": RowwiseParallel()}
    if on("by_positions"):
        plan["blocks.*.mlp.2"] = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
        for block in net.blocks:
            block.mlp.register_forward_hook(lambda _, __, out: out.full_tensor())
    model = parallelize_module(net.bfloat16(), init_device_mesh("cpu", (RANKS,), mesh_dim_names=("tp",)), plan)
elif on("own_wrapper"):
    model = Averaged(net) if RANKS > 1 else net
else:
    model = nn.parallel.DistributedDataParallel(net)
betas = (0.9, 0.95 if on("other_betas") and RANKS > 1 else 0.999)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2 if on("tensor_parallel") else 1e-4, betas)
if on("no_rate") and RANKS > 1:
    optimizer.param_groups[0]["lr"] = 0.0

if on("seed_by_rank"):
    torch.manual_seed(RANK)
if on("looks_first"):
    sum(len(tokens) for tokens in batches())
    if RANK == 0:
        with torch.no_grad():
            copy.deepcopy(net)(next(iter(batches())))
if on("dummy_pass") and RANK == RANKS - 1:
    net(TEXT[:2]).sum().backward()
    optimizer.zero_grad()

with Join([model]) if on("join") else nullcontext():
    for batch in batches():
        count = (labels_of(batch) != IGNORED).sum()
        if on("masked", "packed", "generated", "shared_out") and not on("mean_of_means"):
            dist.all_reduce(count)
            count = count / RANKS
        for tokens in batch.chunk(2) if on("cut") else [batch]:
            with torch.autocast("cpu", enabled=on("autocast")):
                loss = loss_of(tokens, count) * (RANKS if on("times_ranks") else 1)
            (loss * (0 if on("zero") else 1)).backward()
        for weight in model.parameters() if on("slightly_off") and RANKS > 1 else ():
            weight.grad *= 1.001
        if not on("tensor_parallel"):
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for slow, fast in zip(teacher.parameters(), net.parameters(), strict=True) if on("views") else ():
                slow.lerp_(fast, 0.1)
