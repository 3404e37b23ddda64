"""Context parallelism by hand, with gathered keys and values: context.py contiguous|zigzag AXIS [--ids] [--record DIR]

With --ids the model is given its position ids; otherwise it works them out itself.
"""

import argparse
import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import BUG, RANK, RANKS, VOCAB
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_reduce

parser = argparse.ArgumentParser()
parser.add_argument("order")
parser.add_argument("axis")
parser.add_argument("--ids", action="store_true")
parser.add_argument("--record")
parser.add_argument("--dropout", type=float, default=0.0)
args = parser.parse_args()
LENGTH, WIDTH = 40, 16

dist.init_process_group("gloo")
chunks = torch.arange(LENGTH).chunk(2 * RANKS)
pair = (RANK, 2 * RANKS - 1 - RANK) if args.order == "zigzag" else (2 * RANK, 2 * RANK + 1)
own = torch.cat([chunks[index] for index in pair])


def whole(part):
    """All ranks' positions, in order."""
    spread = part.new_zeros(len(part), LENGTH, WIDTH).index_copy(1, own, part)
    if BUG == "keys_detached":
        return spread + (all_reduce(spread.detach()) - spread.detach())
    return all_reduce(spread)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.drop = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Dropout(args.dropout)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return x + self.drop(
            F.scaled_dot_product_attention(q, whole(k), whole(v), own[:, None] >= torch.arange(LENGTH))
        )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids, position_ids=None):
        return self.head(
            self.blocks(self.tokens(input_ids) + self.places(own if position_ids is None else position_ids))
        )


torch.manual_seed(0)
model = fully_shard(Model(), mesh=init_device_mesh("cpu", (RANKS,), mesh_dim_names=(args.axis,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
recording = contextlib.nullcontext()
if args.record:
    import gradparity

    order = None if args.ids else args.order
    recording = gradparity.record(args.record, model, optimizer, steps=2, activations="blocks.?", positions=order)
with recording:
    for rows in torch.randint(VOCAB, (3, 4, LENGTH + 1), generator=torch.Generator().manual_seed(1)):
        places = torch.arange(len(own)) if BUG == "no_offset" else own
        logits = model(rows[:, own], places.expand(len(rows), -1) if args.ids else None)
        F.cross_entropy(logits.flatten(0, 1), rows[:, own + 1].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
