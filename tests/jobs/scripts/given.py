"""A small diffusion loop. Its arguments are faults in what a reference is given, or in what the first steps hide."""

import copy
import itertools
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import backward
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

HABITS = set(sys.argv[1:])
dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
WIDTH, ROWS = 32, 16 // RANKS
torch.manual_seed(0)
DATA = torch.randn(256, WIDTH)


def on(*names):
    return not HABITS.isdisjoint(names)


def faulty(name):
    return on(name) and RANKS > 1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.gate, self.leave = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.drop = nn.Dropout(0.1 * on("dropout"))
        self.register_buffer("gain", torch.full((WIDTH,), 0.0 if faulty("empty_buffer") else 0.5))
        if on("quiet"):
            nn.init.zeros_(self.gate.weight)

    def denoise(self, x, time):
        hidden = self.drop(self.enter(x * time)).tanh()
        return self.leave(x * (1 + self.gain) + self.gate(hidden * (not on("dead"))))

    if not on("no_forward"):
        forward = denoise


class Share(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return itertools.islice(self.source, RANK, None, RANKS)


def loader():
    if on("stream"):
        return DataLoader(Share(Share(DATA) if on("split_twice") else DATA), ROWS)
    if on("own_shuffles"):
        return DataLoader(DATA, ROWS, shuffle=True, generator=torch.Generator().manual_seed(RANK))
    if on("short_epochs"):
        return DataLoader(DATA[:32], ROWS, sampler=DistributedSampler(DATA[:32]))
    return DataLoader(DATA, ROWS, sampler=DistributedSampler(DATA))


def average_gradients():
    trained = [weight for name, weight in net.named_parameters() if not (on("unsynced") and "enter" in name)]
    flat = torch.cat([weight.grad.flatten() for weight in trained])
    handle = dist.all_reduce(flat, async_op=True)
    if not faulty("late_wait"):
        handle.wait()
    flat = flat.double() if on("cast_first") else flat.clone() if on("clone_first") else flat
    flat.div_(RANKS)
    handle.wait()
    for weight, part in zip(trained, flat.chunk(len(trained)), strict=True):
        weight.grad.copy_(part.view_as(weight))


def norm_of(gradients):
    if on("of_a_copy"):
        return torch.cat([gradient.double().flatten() for gradient in gradients]).norm()  # of_a_copy
    if on("of_products"):
        return sum((gradient * gradient).sum().item() for gradient in gradients) ** 0.5  # of_products
    return sum(gradient.square().sum() for gradient in gradients).sqrt()  # of_squares


torch.manual_seed(RANKS)  # so that the two runs begin with other draws
net = model = Model()
if faulty("wrong_fan_in"):
    net.leave.weight.data *= RANKS**0.5
if faulty("copied_shards"):
    net.enter.weight.data[WIDTH // 2 :] = net.enter.weight.data[: WIDTH // 2]
average = copy.deepcopy(net).requires_grad_(False)
tensors = list(average.parameters())
if on("average_in_a_dict"):
    average = {name: weight.detach().clone() for name, weight in net.state_dict().items()}
    tensors = [average[name] for name, _ in net.named_parameters()]
if on("fsdp"):
    fully_shard(net), fully_shard(average)
    tensors = list(average.parameters())
elif not on("by_hand"):
    wrapper = nn.parallel.DistributedDataParallel(net)
    model = wrapper.module if faulty("bypass") else wrapper
optimizer = torch.optim.AdamW(net.parameters(), 1e-3 * (RANKS if on("scaled_rate") else 1))
warm_up = 5000 * (1 if on("unstretched") else RANKS)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: min(1, tick / warm_up) if on("warm_up") else 1)
if not on("same_seed"):
    torch.manual_seed(100 + RANK)

if on("first_rank_evaluates") and RANK == 0:
    with torch.no_grad():
        model(DATA[:2], DATA[:2, :1])  # whose broadcast of the buffers meets the other rank's first training pass
batches = DATA.view(-1, RANKS, ROWS, WIDTH)[:, RANK] if on("no_loader") else loader()
for step, clean in enumerate(batch for _ in range(20) for batch in batches):
    call = net.denoise if on("no_forward") else model
    for number, rows in enumerate(clean.chunk(2 if on("undivided", "early_clip") else 1)):
        noise = torch.randn_like(rows) if not on("no_noise") else rows.roll(1, 1)
        time = torch.rand(len(rows), 1) if not on("no_time") else rows[:, :1]
        if on("imported_backward"):
            backward((call(rows + noise, time) - noise).square().mean())
            continue
        loss = (call(rows + noise, time) - noise).square().mean()
        (loss if on("undivided") else loss * len(rows) / len(clean)).backward()
        if faulty("early_clip") and number == 0:
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)  # the early clip
    if on("clip_first"):
        nn.utils.clip_grad_norm_(net.parameters(), 0.01)  # before the sync
        for weight in net.parameters():
            dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
    elif on("by_hand"):
        average_gradients()
    if on("idle_clip") and (norm := norm_of([weight.grad for weight in net.parameters()])) > 1e3:
        for weight in net.parameters():
            weight.grad.mul_(1e3 / norm)
    last_row = net.leave.weight.detach()[-1].clone() if faulty("still_row") else None
    optimizer.step()
    optimizer.zero_grad()
    for _ in range(0 if faulty("no_ticks") or (RANK and on("first_rank_ticks")) else RANKS):
        schedule.step()  # for each process
    if on("slow_decay") and RANK == 0:
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - 1e-7 * (step + 1))
    if on("sends_rate"):
        dist.broadcast_object_list(rate := [optimizer.param_groups[0]["lr"]])
        optimizer.param_groups[0]["lr"] = rate[0]
    with torch.no_grad():
        if last_row is not None:
            net.leave.weight[-1] = last_row  # by hand
        for slow, fast in zip(tensors, net.parameters(), strict=True):
            if faulty("gathered_average"):
                slow.full_tensor().lerp_(fast.full_tensor(), 0.1)
            elif RANK == 0 or not on("average_on_one_rank"):
                slow.lerp_(fast, 0.1)
