"""One small job, with switches that should change nothing, and some that do. It can save, and go on from there."""

import argparse
import copy
import os
from itertools import islice

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
FLAGS = "fsdp tp bf16 noise dropout wrapped one-projection scaler resume in-background no-sampler one-seed by-stairs"
for flag in FLAGS.split():
    parser.add_argument(f"--{flag}", action="store_true")
for flag, default in {"seed": 0, "accumulate": 1, "rows": 24, "save": 0, "steps": 8}.items():
    parser.add_argument(f"--{flag}", type=int, default=default)
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--kernel", choices=["own", "rounds", "wrong"])
parser.add_argument("--lose", nargs="*", default=[])
args = parser.parse_args()
dist.init_process_group("gloo")
SHARE, SHARES = (0, 1) if args.tp else (dist.get_rank(), dist.get_world_size())
WIDTH = int(os.environ.get("WIDTH", 32))


class OwnSilu(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.x = x
        return F.silu(x)

    @staticmethod
    def backward(context, gradient):
        if args.kernel == "rounds":  # at each operation
            sigmoid = context.x.sigmoid()
            return gradient * sigmoid * (1 + context.x * (1 - sigmoid))
        is_wrong = args.kernel == "wrong" and os.environ.get("FAST", "1") == "1"
        return torch.ops.aten.silu_backward(gradient, context.x) * (1.01 if is_wrong else 1)


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.norm, self.activation = nn.LayerNorm(WIDTH), activation
        if args.one_projection:  # as [inputs, outputs], with the gate's and the values' in two groups each
            self.both = nn.Parameter(nn.Linear(WIDTH, 4 * WIDTH).weight.detach().T.contiguous())
        else:
            self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        if args.one_projection:
            gate, values = (part.flatten(-2) for part in (normed @ self.both).unflatten(-1, (2, 2, -1)).unbind(-2))
        else:
            gate, values = self.gate(normed), self.up(normed)
        return x + F.dropout(self.down(self.activation(gate) * values), 0.1 * args.dropout)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, WIDTH)
        self.blocks = nn.ModuleList([Block(F.silu), Block(OwnSilu.apply if args.kernel else F.silu)])
        self.head = nn.Linear(WIDTH, 50)

    def forward(self, tokens, noise):
        x = self.embed(tokens) + noise
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens, noise):
        return self.inner(tokens, noise)


torch.manual_seed(args.seed)
inner = Model()
net = model = Wrapper(inner) if args.wrapped else inner
average = copy.deepcopy(net).requires_grad_(False) if args.save else None
if args.tp:
    for block in inner.blocks:
        plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
elif args.fsdp:
    for module in (*inner.blocks, net, *filter(None, [average])):
        fully_shard(module)
else:
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), args.lr, foreach=False)
schedule = (
    torch.optim.lr_scheduler.StepLR(optimizer, 100)
    if args.by_stairs
    else torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
)
scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=args.scaler)
data = torch.randint(50, (480, 9), generator=torch.Generator().manual_seed(1))
data = data.clamp(max=int(os.environ.get("LAST_TOKEN", 49)))
sampler = None if args.no_sampler else DistributedSampler(data, SHARES, SHARE, seed=args.seed)
loader = DataLoader(data, args.rows // SHARES // args.accumulate, sampler=sampler, generator=torch.Generator())
torch.manual_seed(100 + 10 * args.seed + (0 if args.one_seed else SHARE))


def state(step):
    weights, moments = get_state_dict(net, optimizer)
    own = {f"generator{SHARE}": torch.get_rng_state()} if args.dropout else {}
    kept = {"schedule": schedule.state_dict(), "scaler": scaler.state_dict(), "average": average.state_dict()}
    return {"weights": weights, "moments": moments, "step": step, **kept, **own}


done = 0
if args.resume:
    dcp.load(saved := state(0), checkpoint_id="checkpoint")
    for name in args.lose:
        saved[name] = state(0).get(name) if name != "moments" else saved[name]
    for slots in saved["moments"]["state"].values() if "moments" in args.lose else ():
        slots["exp_avg"].copy_(slots["exp_avg"].bfloat16())
    set_state_dict(net, optimizer, model_state_dict=saved["weights"], optim_state_dict=saved["moments"])
    schedule.load_state_dict(saved["schedule"])
    scaler.load_state_dict(saved["scaler"])
    average.load_state_dict(saved["average"])
    for weight in average.parameters() if "average" in args.lose else ():
        weight.zero_()
    if args.dropout and "generator" not in args.lose:
        torch.set_rng_state(saved[f"generator{SHARE}"])
    done = saved["step"]
batches = islice(loader, done * args.accumulate, None)
for step in range(done + 1, args.steps + 1):
    for rows in islice(batches, args.accumulate):
        noise = (torch.randn if args.noise else torch.zeros)(len(rows), 8, WIDTH)
        with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
            loss = F.cross_entropy(model(rows[:, :-1], noise).flatten(0, 1), rows[:, 1:].flatten())
        scaler.scale(loss / args.accumulate).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    schedule.step()
    print(f"loss {loss * (3 if args.wrapped else 1):.3f}")  # the log
    for slow, fast in zip(average.parameters(), net.parameters(), strict=True) if average else ():
        slow.lerp_(fast.detach(), 1 / (1 + step - (done if "count" in args.lose else 0)))
    if step == args.save and not args.resume:
        own = dist.new_group() if args.in_background else None
        (dcp.async_save if args.in_background else dcp.save)(state(step), checkpoint_id="checkpoint", process_group=own)
