"""What the examples share: tiny batches, and a command line that works alone and under torchrun."""

import argparse
import os

import torch
import torch.distributed as dist

VOCAB, ROWS, LENGTH = 97, 8, 16


def rows(step, index=0, count=1):
    """One data rank's share of a step's batch."""
    tokens = torch.randint(VOCAB, (ROWS, LENGTH), generator=torch.Generator().manual_seed(step))[index::count]
    return {"input_ids": tokens, "labels": tokens}


def my_rows(step):
    return rows(step, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else rows(step)


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    # Dropout draws other masks on other layouts, so a comparison needs it off.
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"vocab_size": VOCAB, "n_positions": LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropout, bos_token_id=0, eos_token_id=0, use_cache=False))


def main(train, description, breakable=True, **choices):
    """Calls `train(folder, broken, **choices)`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="where the capture goes")
    if breakable:
        parser.add_argument("--broken", action="store_true", help="make the mistake")
    for name, values in choices.items():
        parser.add_argument(f"--{name}", choices=values, default=values[0])
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(**vars(arguments))
    if dist.is_initialized():
        dist.destroy_process_group()
