"""A small training script that knows nothing of gradparity. The guide's comparisons run on it, on a CPU."""

import argparse
import os
from itertools import islice

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

ROWS = 24  # in a step, on all ranks together


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true", help="shard the weights, in place of DDP")
    parser.add_argument("--accumulate", type=int, default=1, help="microbatches in a step")
    parser.add_argument("--broken-activation", action="store_true", help="approximate the activation")
    parser.add_argument("--save", action="store_true", help="write a checkpoint after the third step")
    parser.add_argument("--resume", action="store_true", help="go on from that checkpoint")
    return parser.parse_args()


def main() -> None:
    args, ranks, rank = parse_arguments(), int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("RANK", "0"))
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(20 * ROWS, 32), torch.randint(10, (20 * ROWS,)))
    activation = nn.SiLU() if args.broken_activation else nn.GELU()
    model: nn.Module = nn.Sequential(nn.Sequential(nn.Linear(32, 64), activation), nn.Linear(64, 10))
    if ranks > 1:
        dist.init_process_group("gloo")
        model = fully_shard(model) if args.fsdp else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    done = 0
    if args.resume:
        saved = torch.load(f"checkpoint{rank}.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
    loader = DataLoader(data, ROWS // ranks // args.accumulate, sampler=DistributedSampler(data, ranks, rank))
    batches = islice(loader, done * args.accumulate, None)
    for step in range(done + 1, 11):
        for inputs, labels in islice(batches, args.accumulate):
            torch.autograd.backward(nn.functional.cross_entropy(model(inputs), labels) / args.accumulate)
        optimizer.step()
        optimizer.zero_grad()
        if args.save and step == 3:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, f"checkpoint{rank}.pt")


if __name__ == "__main__":
    main()
