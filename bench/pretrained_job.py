"""Fine-tunes a pretrained model on a text in bf16: pretrained_job.py MODEL TEXT fsdp|tp-mlp|tp [LAYERS]"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS, LENGTH = 2, 64
MLP = {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
ATTENTION = {f"self_attn.{part}_proj": ColwiseParallel() for part in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}


def in_fp32(product: Callable[..., Tensor], *operands: Tensor, **factors: float) -> Tensor:
    """Sums in fp32 and rounds once, as a GPU does. Most CPUs take minutes over a step with PyTorch's bf16 kernel."""
    wide = product(*(each.float() for each in operands), **factors, out=torch.empty(0))
    return wide.to(operands[0].dtype)


def main(name: str, text: str, layout: str, layers: str = "") -> None:
    kernels = torch.library.Library("aten", "IMPL")
    for product in (torch.mm, torch.addmm):
        kernels.impl(product.__name__, partial(in_fp32, product), "CPU")
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),), mesh_dim_names=(layout.partition("-")[0],))
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(Path(text).read_text(), verbose=False)["input_ids"])
    rows = TensorDataset(ids.unfold(0, LENGTH, LENGTH))
    sizes = {"num_hidden_layers": int(layers)} if layers else {}
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False, **sizes).train()
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    if layout == "fsdp":
        for part in (*blocks, model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    else:
        for block in blocks:
            parallelize_module(block, mesh, MLP if layout == "tp-mlp" else MLP | ATTENTION)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for (batch,) in DataLoader(rows, ROWS, sampler=DistributedSampler(rows) if layout == "fsdp" else None):
        with torch.autocast("cpu", enabled=layout != "fsdp"):
            loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(*sys.argv[1:])
