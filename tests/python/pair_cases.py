"""Jobs on two ranks. `launch.py` runs them, and test_recorded_pairs.py judges them."""

import os
import runpy
import threading
from functools import partial

import gradparity
import torch
import torch.distributed as dist
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

WORLD, MICROBATCHES = 2, 4

# The fault is made within a package, and other lines of the script are recorded too.
SCRIPT = """\
import torch.distributed as dist
import toy
loss = toy.token_loss(model(tokens), labels)
dist.all_reduce(loss.detach().clone())
loss.backward()
{fault}
toy.clip(model)
optimizer.step()
"""
FAULTY_LINE = SCRIPT.splitlines().index("{fault}") + 1
PACKAGE = """\
import torch.distributed as dist
def sum_again(gradient):
    dist.all_reduce(gradient)
"""
SUMS_AGAIN = "package['sum_again'](model.module.head.weight.grad)"


def share(alone=False):
    return toy.batch(0) if alone else toy.batch(0, dist.get_rank(), WORLD)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)


def run_script(folder, fault=SUMS_AGAIN, started_in="."):
    """Each rank has its own copy of a project, with the script as src/train.py."""
    project = folder.with_name(f"{folder.name}-project{dist.get_rank()}")
    files = {"src/train.py": SCRIPT.format(fault=fault), "env/site-packages/syncing.py": PACKAGE}
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True)
        (project / name).write_text(text)
    model, (tokens, labels) = DDP(toy.Model()), share()
    names = {"model": model, "optimizer": sgd(model), "tokens": tokens, "labels": labels}
    names["package"] = runpy.run_path(str(project / "env/site-packages/syncing.py"))
    os.chdir(project / started_in)
    with gradparity.record(folder, model, names["optimizer"]):
        runpy.run_path(str(project / "src/train.py"), names)


def accumulate(folder, loss_by=1, gradients_by=1, alone=False):
    model = toy.Model() if alone else DDP(toy.Model())
    optimizer, (tokens, labels) = sgd(model), share(alone)
    with gradparity.record(folder, model, optimizer, activations=True) as recording:
        for x, y in zip(tokens.chunk(MICROBATCHES), labels.chunk(MICROBATCHES), strict=True):
            loss = toy.token_loss(model(x), y, "sum") / y.numel() / loss_by
            loss.backward()
            recording.log(loss=loss, labels=y)
        for weight in model.parameters():
            weight.grad.div_(gradients_by)
        optimizer.step()


def mixed_precision(folder, alone=False):
    """An FSDP2 policy, or autocast on one device."""
    model, (tokens, labels) = toy.Model(), share(alone)
    if not alone:
        mesh = init_device_mesh("cpu", (WORLD,), mesh_dim_names=("fsdp",))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = sgd(model)
    with gradparity.record(folder, model, optimizer, activations=True) as recording:
        with torch.autocast("cpu", torch.bfloat16, enabled=alone):
            loss = toy.token_loss(model(tokens), labels, "sum") / labels.numel()
        loss.backward()
        recording.log(loss=loss, labels=labels)
        optimizer.step()


def save_in_the_background(folder):
    """A thread gathers on a group of its own, as `dcp.async_save` does. Rank 1's gets there a step after rank 0's."""
    model, (tokens, labels), group = DDP(toy.Model()), share(), dist.new_group()
    optimizer, works = sgd(model), []

    def gather():
        works.append(dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1), group, async_op=True))

    with gradparity.record(folder, model, optimizer, steps=2):
        for step in range(2):
            optimizer.zero_grad()
            toy.token_loss(model(tokens), labels).backward()
            if step == dist.get_rank():
                (thread := threading.Thread(target=gather)).start()
                thread.join()
            optimizer.step()
    works[0].wait()


CASES = {
    "saves_in_the_background": save_in_the_background,
    "summed_again": run_script,
    "started_elsewhere": partial(run_script, started_in="env"),
    "scaled": partial(run_script, fault="model.module.head.weight.grad.mul_(3)"),
    "divides_gradients": partial(accumulate, gradients_by=MICROBATCHES),
    "never_divides": accumulate,
    "policy": mixed_precision,
}
