"""Starts its two ranks: own_ranks.py spawn|processes|fabric PORT. $BUG multiplies the loss by their number."""

import multiprocessing
import os
import sys
from argparse import Namespace

import torch
import torch.distributed as dist
from torch import nn


def train(model, optimizer, backward, ranks):
    while True:
        loss = model(torch.randn(4, 16)).square().mean()
        backward(loss * (ranks if os.environ.get("BUG") else 1))
        optimizer.step()
        optimizer.zero_grad()


def work(rank, settings):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{settings.port}", rank=rank, world_size=settings.size)
    model = nn.parallel.DistributedDataParallel(nn.Linear(16, 4))
    train(model, torch.optim.SGD(model.parameters(), 0.1), torch.Tensor.backward, settings.size)


def with_fabric(devices):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", devices=devices, strategy="ddp")
    fabric.launch()
    model = nn.Linear(16, 4)
    train(*fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1)), fabric.backward, devices)


if __name__ == "__main__":
    settings = Namespace(size=2, port=sys.argv[2])
    if sys.argv[1] == "fabric":
        with_fabric(settings.size)
    elif sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(work, (settings,), settings.size)
    else:
        for rank in range(settings.size):
            multiprocessing.get_context("spawn").Process(target=work, args=(rank, settings)).start()
