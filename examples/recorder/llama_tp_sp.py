"""Llama under tensor and sequence parallelism.

Broken, the plan leaves out the final norm. It still runs on each rank's own positions, but nothing sums its
gradient: missing_sync.

    python llama_tp_sp.py captures/single
    torchrun --nproc-per-node 2 llama_tp_sp.py captures/tp --broken
    gradparity diff captures/single captures/tp
"""

import gradparity
import torch
import torch.distributed as dist
from common import LENGTH, VOCAB, main, rows
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers import LlamaConfig, LlamaForCausalLM


def plan(broken):
    positions = Shard(1)
    styles = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=positions),
        "model.layers.*.*_layernorm": SequenceParallel(),
        "model.layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": positions},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        ),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(output_layouts=positions),
        "model.layers.*.mlp": PrepareModuleInput(input_layouts=positions, desired_input_layouts=Replicate()),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(output_layouts=positions),
        "lm_head": ColwiseParallel(input_layouts=positions, output_layouts=Replicate()),
    }
    return styles if broken else styles | {"model.norm": SequenceParallel()}


def attend_to_all_positions(attention, args, kwargs):
    # transformers would size the mask by this rank's positions. Without one, attention is causal by itself.
    return args, kwargs | {"attention_mask": None}


def train(folder, broken=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, num_key_value_heads=2, use_cache=False, **sizes))
    if dist.is_initialized():
        parallelize_module(
            model, init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",)), plan(broken)
        )
        for layer in model.model.layers:
            layer.self_attn.register_forward_pre_hook(attend_to_all_positions, with_kwargs=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)

    with gradparity.record(folder, model, optimizer, activations=["*.self_attn", "*.mlp"]) as recording:
        loss = model(**rows(0), position_ids=torch.arange(LENGTH)[None]).loss
        loss.backward()
        optimizer.step()
        recording.log(loss=loss)


if __name__ == "__main__":
    main(train, __doc__)
