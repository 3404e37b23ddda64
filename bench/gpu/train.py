"""A training script with dropout and shuffled rows, which knows nothing of gradparity: train.py LAYOUT BACKEND [BUG]"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel


def main(layout: str, backend: str, bug: str = "") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        os.environ["NCCL_HOSTID"] = os.environ["RANK"]  # NCCL lets ranks share a GPU only if they claim different hosts
    dist.init_process_group(f"cpu:gloo,cuda:{backend}" if device == "cuda" else backend)
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "n_embd": 128, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = wrapped = GPT2LMHeadModel(GPT2Config(use_cache=False, **sizes)).to(device)
    rows = TensorDataset(torch.randint(512, (256, 64)))
    torch.manual_seed(1 + dist.get_rank())
    if layout == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    for (tokens,) in DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows), pin_memory=device == "cuda"):
        ids = tokens.to(device, non_blocking=True)
        (model if bug == "unwrapped" else wrapped)(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(*sys.argv[1:])
