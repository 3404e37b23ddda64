"""A small language model under torch.distributed.pipelining: pipeline.py SCHEDULE [--tied] [--fsdp] [--record DIR]"""

import argparse
import contextlib
import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import BUG, RANKS, VOCAB
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("schedule")
parser.add_argument("--record")
parser.add_argument("--dropout", type=float, default=0.0)
for flag in ("--tied", "--fsdp"):
    parser.add_argument(flag, action="store_true")
args = parser.parse_args()
LAYERS, WIDTH, MICROBATCHES = 4, 32, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(WIDTH, 48), nn.Dropout(args.dropout), nn.Linear(48, WIDTH)

    def forward(self, x):
        return x + self.down(self.drop(self.up(x).tanh()))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleDict({str(index): Block() for index in range(LAYERS)})
        self.first = self.last = True
        self.head = None if args.tied else nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        x = self.embed(tokens) if self.first else tokens
        for layer in self.layers.values():
            x = layer(x)
        if not self.last:
            return x
        return F.linear(x, self.embed.weight) / WIDTH if args.tied else self.head(x)

    def stage(self, index, count):
        part = copy.deepcopy(self)
        part.first, part.last = index == 0, index == count - 1
        part.layers = nn.ModuleDict(
            {key: own for key, own in part.layers.items() if int(key) * count // LAYERS == index}
        )
        if BUG == "renumbered":
            part.layers = nn.ModuleDict({str(number): own for number, own in enumerate(part.layers.values())})
        part.embed = part.embed if part.first or (part.last and args.tied) else None
        part.head = part.head if part.last else None
        return part


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


dist.init_process_group("gloo")
shards = 2 if args.fsdp and RANKS > 1 else 1
mesh = init_device_mesh("cpu", (RANKS // shards, shards), mesh_dim_names=("depth", "rows"))
depth, place = mesh["depth"].size(), mesh["depth"].get_local_rank()
torch.manual_seed(0)
parts = [Model()]
if depth > 1:
    kind = getattr(pipelining, f"Schedule{args.schedule}")
    laps = {"GPipe": [place], "1F1B": [place], "ZBVZeroBubble": [place, 2 * depth - 1 - place]}
    own = laps.get(args.schedule, [place, depth + place])
    parts = [parts[0].stage(index, depth * len(own)) for index in own]
    for part in parts if shards > 1 else ():
        fully_shard(part, mesh=mesh["rows"])
    group, device = mesh["depth"].get_group(), torch.device("cpu")
    stages = [
        pipelining.PipelineStage(part, index, depth * len(own), device, group=group)
        for part, index in zip(parts, own, strict=True)
    ]
    schedule = kind(stages if len(own) > 1 else stages[0], MICROBATCHES, loss_of, scale_grads=BUG != "unscaled")
weights = [weight for part in parts for weight in part.parameters()]
optimizer = torch.optim.AdamW(weights, lr=1e-2 if BUG == "stage_rate" and place == 1 else 1e-3)


def train(rows):
    if depth == 1:
        losses = [loss_of(parts[0](rows[:, :-1]), rows[:, 1:])]
        losses[0].backward()
    else:
        inputs = [rows[:, :-1]] if any(part.first for part in parts) else []
        losses = []
        schedule.step(*inputs, target=rows[:, 1:] if any(part.last for part in parts) else None, losses=losses)
    for loss in losses if args.record else ():
        recording.log(loss=loss)
    if args.tied and depth > 1 and BUG != "tie_not_summed":
        dist.all_reduce(next(part.embed for part in parts if part.embed).weight.grad, group=group)
    if BUG == "stage_scaled" and place == 1:
        for weight in weights:
            weight.grad.mul_(3)
    if not (BUG == "stage_never_steps" and place == 1):
        optimizer.step()
    optimizer.zero_grad()


recording = contextlib.nullcontext()
if args.record:
    import gradparity

    recording = gradparity.record(args.record, parts, optimizer, steps=2, activations="layers.?")
with recording:
    for batch in torch.randint(VOCAB, (3, 8 * 2, 13), generator=torch.Generator().manual_seed(1)):
        train(batch.chunk(shards)[mesh["rows"].get_local_rank()])
dist.destroy_process_group()
