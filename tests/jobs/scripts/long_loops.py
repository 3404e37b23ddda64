"""Loops whose steps are not all alike: long_loops.py KIND. With BUG, something goes wrong from iteration 20 on."""

import sys

import torch
import torch.distributed as dist
from common import BUG, RANK
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
torch.manual_seed(0)
generator, critic = (DistributedDataParallel(nn.Linear(8, 8)) for _ in range(2))
torch.manual_seed(1 + RANK)
optimizer = torch.optim.SGD(generator.parameters(), 0.01)

if sys.argv[1] == "join":
    for _ in range(8):
        with Join([generator]):
            for _ in range(7 + 2 * RANK):
                generator(torch.randn(4, 8)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
else:
    critics_optimizer = torch.optim.SGD(critic.parameters(), 0.01)
    for iteration in range(70):
        bug = BUG if iteration >= 20 else ""
        critic.requires_grad_(True)
        for _ in range(3):
            critics_optimizer.zero_grad()
            critic(torch.randn(4, 8)).square().mean().backward()
            if bug == "clear_early":
                critics_optimizer.zero_grad()
            critic(torch.randn(4, 8)).square().mean().backward()
            if bug != "by_hand":
                critics_optimizer.step()
        critic.requires_grad_(False)
        if bug != "never_clear":
            optimizer.zero_grad()
        critic.module(
            (generator.module if bug == "bypass" else generator)(torch.randn(4, 8))
        ).square().mean().backward()
        if bug != "by_hand":
            optimizer.step()
dist.destroy_process_group()
