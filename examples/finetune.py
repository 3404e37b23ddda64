"""A small Llama under FSDP2, with a fault from a public bug report. It knows nothing of gradparity.

    gradparity check -- torchrun --standalone --nproc-per-node 2 examples/finetune.py [--fixed]

Its norms are kept whole, so their gradients must be averaged by hand. The loop that does so takes all gradients, and
averages each rank's shard of the others with the other ranks' different shards.
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from transformers import LlamaConfig, LlamaForCausalLM

dist.init_process_group("gloo")
torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes))
norms = [weight for name, weight in model.named_parameters() if "norm" in name]
mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",))
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh, ignored_params=set(norms))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
text = torch.randint(256, (256, 16))

for tokens in DataLoader(text, batch_size=4, sampler=DistributedSampler(text)):
    model(input_ids=tokens, labels=tokens).loss.backward()
    for weight in norms if "--fixed" in sys.argv else model.parameters():
        local = weight.grad.to_local() if hasattr(weight.grad, "to_local") else weight.grad
        dist.all_reduce(local, dist.ReduceOp.AVG)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
