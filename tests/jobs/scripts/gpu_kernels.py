"""A correct job whose kernels behave on a CPU as some do on a GPU: gpu_kernels.py HABIT..."""

import sys
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_mask
from torch.utils.data import DataLoader, DistributedSampler


def on(name):
    return name in sys.argv[1:]


dist.init_process_group("gloo")
RANKS = dist.get_world_size()
CUDNN = np.random.default_rng()  # its dropout has a state of its own
DTYPE = torch.bfloat16 if on("bf16") else torch.float32


def dropout_by_layout(values, p, _):
    """CUDA's takes the random numbers in another order unless it can read several elements at once."""
    kept = torch.empty(values.numel()).bernoulli_(1 - p).bool()
    mask = (kept if values.is_contiguous() and values.storage_offset() % 4 == 0 else kept.flip(0)).view(values.shape)
    return values * mask / (1 - p), mask


class AddsInPlace(torch.autograd.Function):
    """A linear layer that adds to the weight's gradient, and hands the sum back to autograd."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        total, ctx.weight.grad = ctx.weight.grad, None
        rows, x = grad.flatten(0, 1).T, ctx.x.flatten(0, 1)
        return grad @ ctx.weight, rows @ x if total is None else total.addmm_(rows, x)


class OverwritesLogits(torch.autograd.Function):
    """A cross entropy that leaves its gradient in their place, unseen by autograd."""

    @staticmethod
    def forward(ctx, logits, labels):
        loss = F.cross_entropy(logits, labels)
        ctx.grad = logits.data.copy_((logits.softmax(-1) - F.one_hot(labels, 32)) / len(labels))
        return loss

    @staticmethod
    def backward(ctx, grad):
        return ctx.grad * grad, None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(32, 33), nn.Linear(32, 32), nn.Linear(32, 32)
        self.rnn = nn.GRU(32, 32, 2, dropout=0.5, batch_first=True) if on("rnn") else None
        if on("packed_weights"):  # any bits, as QLoRA keeps them under FSDP
            bits = torch.arange(-1024, 1024, dtype=torch.int16).view(torch.bfloat16)
            self.packed = nn.Parameter(bits.clone(), requires_grad=False)

    def forward(self, tokens, allows=None, labels=None):
        x = self.embed(tokens)[..., 1:]
        if on("strided_dropout"):
            x = torch.native_dropout(x, 0.25, True)[0]
        if on("packed_weights"):
            x = x + self.packed.view(torch.uint8)[:32].to(x.dtype) / 256
        if self.rnn:
            x = self.rnn(x)[0] * torch.from_numpy(CUDNN.random(x.shape, np.float32) > 0.5)
        if allows:
            mask = create_mask(allows, len(tokens), 1, 8, 8, "cpu")
            x = F.scaled_dot_product_attention(*[x[:, None]] * 3, mask)[:, 0]
        x = AddsInPlace.apply(x, self.mix.weight) + self.mix.bias if on("adds_in_place") else self.mix(x)
        logits = self.head(x.tanh()).float()
        return logits if labels is None else (OverwritesLogits.apply(logits.flatten(0, 1), labels.flatten()), logits)


def within_documents(tokens):
    documents = (tokens % 4 == 0).cumsum(1)

    def allows(row, _, query, key):
        return documents[row, query] == documents[row, key]

    create_mask(allows, len(tokens), 1, 8, 8, "cpu")  # outside the model too, as a block mask is
    return allows


def average_as_nccl(_, bucket):
    """It multiplies by a reciprocal that it has rounded to the gradients' dtype."""
    scaled = bucket.buffer().mul_(float(torch.tensor(1 / RANKS, dtype=DTYPE)))
    return dist.all_reduce(scaled, async_op=True).get_future().then(lambda done: done.value()[0])


if on("strided_dropout"):
    library = torch.library.Library("aten", "IMPL")
    library.impl("native_dropout", dropout_by_layout, "CPU")
if on("rnn"):
    from gradparity.adapters import cuda

    cuda._DEVICE = "cpu"
torch.manual_seed(0)
rows = torch.randint(32, (900, 9))
model = nn.parallel.DistributedDataParallel(Model().to(DTYPE))
if on("nccl_mean"):
    model.register_comm_hook(None, average_as_nccl)
optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.5)
torch.manual_seed(1 + dist.get_rank())
microbatches = 3 if on("adds_in_place") else 1
for number, batch in enumerate(DataLoader(rows, 4, sampler=DistributedSampler(rows)), 1):
    tokens, labels = batch[:, :-1], batch[:, 1:]
    allows = within_documents(tokens) if on("mask_function") else None
    with model.no_sync() if number % microbatches else nullcontext():
        if on("overwritten_logits"):
            loss = model(tokens, allows, labels)[0]
        else:
            loss = F.cross_entropy(model(tokens, allows).flatten(0, 1), labels.flatten())
        (loss / microbatches).backward()
    if on("loses_a_microbatch") and RANKS > 1 and number % microbatches == 1:
        model.module.mix.weight.grad.mul_(0.5)
    if number % microbatches == 0:
        optimizer.step()
        optimizer.zero_grad()
