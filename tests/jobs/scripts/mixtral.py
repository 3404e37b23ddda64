"""A transformers Mixtral in bf16: mixtral.py fsdp|tp [--checkpointing] [--replay DIR]

Under TP some tokens change expert. Under FSDP each rank takes the auxiliary loss over its own rows.
"""

import argparse
import contextlib

import torch
import torch.distributed as dist
from common import BUG, RANK, RANKS, VOCAB
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import MixtralConfig, MixtralForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("layout")
parser.add_argument("--checkpointing", action="store_true")
parser.add_argument("--replay")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


def build():
    torch.manual_seed(args.seed)
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 3, "num_local_experts": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    balance = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    config = MixtralConfig(vocab_size=VOCAB, use_cache=False, initializer_range=0.1, **sizes, **heads, **balance)
    return MixtralForCausalLM(config).train()


def without_expert_0(topk):
    """The scores stay as they are, but the choice is made among the others."""

    def choose(scores, k, dim=-1):
        _, chosen = topk(scores.index_fill(-1, torch.tensor(0), 0), k, dim=dim)
        return scores.gather(dim, chosen), chosen

    return choose


dist.init_process_group("gloo")
tp = RANKS if args.layout == "tp" else 1
mesh = init_device_mesh("cpu", (RANKS // tp, tp), mesh_dim_names=("fsdp", "tp"))
model, policy = build(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
if args.checkpointing:
    model.gradient_checkpointing_enable()
if BUG == "expert_masked":
    torch.topk = without_expert_0(torch.topk)
for layer in model.model.layers:
    if tp > 1:
        plan = {f"{name}_proj": ColwiseParallel() for name in "qkv"} | {"o_proj": RowwiseParallel()}
        parallelize_module(layer.self_attn, mesh["tp"], plan)
    fully_shard(layer, mesh=mesh["fsdp"], mp_policy=policy)
fully_shard(model, mesh=mesh["fsdp"], mp_policy=policy)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
recording = contextlib.nullcontext()
if args.replay:
    import gradparity

    recording = gradparity.record(f"{args.replay}/job", model, optimizer)
with recording:
    for rows in torch.randint(VOCAB, (3, 8, 48), generator=torch.Generator().manual_seed(args.seed)):
        mine = rows.chunk(mesh["fsdp"].size())[mesh["fsdp"].get_local_rank()]
        model(input_ids=mine, labels=mine).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
if args.replay and RANK == 0:
    gradparity.replay(f"{args.replay}/job", build(), lambda own, batch: own(**batch).loss, args.replay)
