"""One step of a Llama with over 500 million parameters under FSDP2, on two ranks: half_billion.py [CAPTURE]

Prints the parameters, the step's seconds and each rank's peak memory, as JSON.
"""

import contextlib
import json
import resource
import sys
import tempfile
import time

import gradparity
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

RANKS = 2
SIZES = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 15, "num_attention_heads": 12}


def step(rank: int, store: str, capture: str | None) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32000, use_cache=False, **SIZES))
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=False)
    tokens = torch.randint(32000, (1, 32), generator=torch.Generator().manual_seed(rank))
    start = time.perf_counter()
    with gradparity.record(capture, model, optimizer, sketch=True) if capture else contextlib.nullcontext():
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
        optimizer.step()
    seconds, peaks = time.perf_counter() - start, [0] * RANKS
    dist.all_gather_object(peaks, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    if rank == 0:
        print(json.dumps({"parameters": model.num_parameters(), "seconds": seconds, "peaks": peaks}))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(step, (f"{scratch}/store", next(iter(sys.argv[1:]), None)), RANKS)
