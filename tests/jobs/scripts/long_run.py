"""A run of STEPS steps in which something happens at step AT: long_run.py [WHAT...]. It saves its model at the end."""

import os
import resource
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

WHAT, STEPS, AT = set(sys.argv[1:]), int(os.environ.get("STEPS", 70)), int(os.environ.get("AT", 21))
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(24, 48), nn.BatchNorm1d(48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, 24))
if WHAT & {"unfreeze", "unfreeze_on_one"}:
    model[0].requires_grad_(False)
net = fully_shard(model) if "fsdp" in WHAT else DistributedDataParallel(model)
net = torch.compile(net, backend="aot_eager") if "compile" in WHAT else net
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
scaler = torch.amp.GradScaler("cpu", 2.0**127, growth_interval=9, enabled="scaler" in WHAT)
critic = DistributedDataParallel(nn.Linear(24, 600)) if "turns" in WHAT else None
critics_optimizer = critic and torch.optim.SGD(critic.parameters(), 1e-3)
torch.manual_seed(1 + rank)
hooked = []


def train_a_probe():
    probe = nn.Linear(24, 1)
    own = torch.optim.SGD(probe.parameters(), 0.1)
    for _ in range(5):
        probe(torch.randn(4, 24)).sum().backward()
        own.step()


def happen():
    global net
    if "unfreeze" in WHAT or ("unfreeze_on_one" in WHAT and rank == 1):
        model.requires_grad_(True)
    if "wrap_again" in WHAT:
        del net
        net = DistributedDataParallel(model)
    if "unwrap" in WHAT:
        net, model.kept = model, [net]
    if "probe" in WHAT and rank == 0:
        train_a_probe()
    if "full_disk" in WHAT and rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    if "graph" in WHAT:
        torch.cuda.is_current_stream_capturing = lambda: True
    if "crash" in WHAT:
        sys.exit(7)


def loss_of(rows):
    output = net(rows)
    if any(module._forward_pre_hooks for module in model.modules()) or any(
        p._backward_hooks for p in model.parameters()
    ):
        hooked.append(step)
    return (output - rows).square().mean() + (critic(output).square().mean() if critic else 0)


def forward_and_backward(rows):
    scaler.scale(loss_of(rows) * 100).backward()


if "compile_step" in WHAT:
    forward_and_backward = torch.compile(forward_and_backward, backend="aot_eager")
for step in range(STEPS):
    if step == AT:
        happen()
    is_late, rows = step >= AT, torch.randn(8, 24)
    if ("skip_a_batch" in WHAT and step == AT) or ("clear_early" in WHAT and is_late):
        forward_and_backward(torch.randn(8, 24))
        optimizer.zero_grad()
    forward_and_backward(rows)
    if "bad_device" in WHAT and is_late and rank == 1:
        model[4].weight.grad[3, 5] += 0.01
    scaler.unscale_(optimizer)
    if "local_clip" in WHAT and is_late:
        shards = [p.grad.to_local() for p in model.parameters()]
        factor = (0.5 / torch.stack([shard.norm() for shard in shards]).norm()).clamp(max=1)
        for shard in shards:
            shard.mul_(factor)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
    schedule.step()
    if not ("never_clear" in WHAT and is_late):
        optimizer.zero_grad()
    if critic:
        critics_optimizer.zero_grad()
        critic(rows).square().mean().backward()
        critics_optimizer.step()
    if step == 0 and "fsdp" not in WHAT and rank == 0:
        torch.save(model, "first.pt")
    time.sleep(float(os.environ.get("PAUSE", 0)) * is_late)
if rank == 0:
    torch.save([(p.to_local() if "fsdp" in WHAT else p).detach() for p in model.parameters()], "last.pt")
    print("hooked:", *dict.fromkeys(hooked))
dist.destroy_process_group()
