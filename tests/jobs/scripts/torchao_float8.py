"""torchao's float8 layers under FSDP2, emulated, with their weights gathered in float8."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
convert_to_float8_training(model, config=Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True))
fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer = torch.optim.AdamW(model.parameters())
rows = torch.randn(256, 32)
for batch in DataLoader(rows, 16, sampler=DistributedSampler(rows)):
    (model(batch).float() - batch.flip(1)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
