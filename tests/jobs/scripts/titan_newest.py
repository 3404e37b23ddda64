"""torchtitan 0.5's Trainer on a CPU, with its Grain loader and its chunked loss: titan_newest.py [--tp] [--bf16] ...

It needs the newest PyTorch, so scripts/releases runs it.
"""

# ruff: noqa: E402
import json
import os
import random
import sys
import tempfile
import types
from dataclasses import dataclass

os.environ["TORCHDYNAMO_DISABLE"] = "1"
import torch
import torch.nn.functional as F
from common import seeded_weight
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor
from torch.nn.attention.flex_attention import AuxOutput, create_mask
from torchtitan.tools import utils


def on(name):
    return f"--{name}" in sys.argv


def nothing(*_, **__):
    return None


def attention(q, k, v, *, block_mask, scale, enable_gqa, **_):
    """Flex attention has no backward pass on a CPU."""
    mask = create_mask(block_mask.mask_mod, 1, None, q.shape[2], k.shape[2], q.device)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa), AuxOutput()


utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), nothing),
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda _: "cpu",
    memory_stats=lambda _: {},
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=1 << 30),
)
# Only CUDA multiplies bf16 matrices into fp32.
_mm, _addmm = torch.mm, torch.addmm
torch.mm = lambda *both, out_dtype=None: _mm(*(each.to(out_dtype or each.dtype) for each in both))
torch.addmm = lambda *all, out_dtype=None, **k: _addmm(*(each.to(out_dtype or each.dtype) for each in all), **k)
# gloo has no PREMUL_SUM, which FSDP2 uses once a divide factor is set.
_set = FSDPModule.set_gradient_divide_factor
FSDPModule.set_gradient_divide_factor = lambda m, factor: (_set(m, factor), m.set_force_sum_reduction_for_comms(True))

from torchtitan.components.data import ConcatThenSplitPackingConfig, SingleDatasetConfig
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import accelerator_graph
from torchtitan.models.common.attention.attention import FlexInnerAttention
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

FlexInnerAttention._compiled_flex_attn = attention


class Letters(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()
        self.eos_id = 0

    def encode(self, text, **_):
        return [*map(ord, text), 0]

    def decode(self, ids, **_):
        return "".join(map(chr, ids))

    def get_vocab_size(self):
        return 2048


sharded = int(os.environ["WORLD_SIZE"]) > 1
layout = ParallelismConfig(tensor_parallel_degree=2 if on("tp") and sharded else 1)
config = llama3_debugmodel(32, parallelism=layout, attn_backend="flex")
config.model.layers = config.model.layers[:2]
config.tokenizer = Letters.Config()
config.training.steps, config.training.num_tokens_per_microbatch_per_dp_rank = 4, 64
config.precision.param_dtype = "bfloat16" if on("bf16") else "float32"
config.debug.seed = 0
if "GRADPARITY_JOB" in os.environ:  # on a GPU its default is to replay a graph, in which no hook runs
    assert "gradparity" in accelerator_graph._unsupported_reason()
if on("whole_loss"):
    config.loss = config.loss.loss_fn
dice = random.Random(0)
with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as texts:
    for _ in range(200):
        print(
            json.dumps({"text": "".join(chr(dice.randrange(1, 2048)) for _ in range(dice.randrange(8, 30)))}),
            file=texts,
        )
    texts.flush()
    source = IndexedJsonlSource.Config(patterns=(texts.name,))
    config.dataloader.dataset = ConcatThenSplitPackingConfig(
        dataset=SingleDatasetConfig(source=source, processor=TextProcessor.Config())
    )
    trainer = config.build()
    with torch.no_grad():  # on a CPU, DTensor gives every shard the same random numbers
        for name, weight in trainer.engine.model_parts[0].named_parameters():
            if "norm" not in name:
                whole = seeded_weight(name, weight.shape)
                weight.copy_(distribute_tensor(whole, weight.device_mesh, weight.placements))
    trainer.train()
    trainer.close()
torch.distributed.destroy_process_group()
