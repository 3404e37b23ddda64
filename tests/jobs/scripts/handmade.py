"""Parallelism on plain tensors, with no framework. Its arguments choose the kinds, and any fault."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

HABITS = set(sys.argv[1:])
dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
WIDTH, ROWS = 16, 8


def on(*names):
    return not HABITS.isdisjoint(names)


TP, PP = (RANKS if on(kind) else 1 for kind in ("tensor", "pipeline"))
DP = RANKS if not on("tensor", "pipeline", "cut_rows") else 1


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        if TP > 1 and not on("no_input_sum"):
            dist.all_reduce(gradient := gradient.clone())
        return gradient


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(_, part):
        total = part * (1.03 if TP > 1 and on("forward_error") else 1)
        if TP > 1:
            dist.all_reduce(total)
        return total

    @staticmethod
    def backward(_, gradient):
        return gradient


class Total(nn.Module):
    def forward(self, part):
        return Leave.apply(part) + (TP > 1 and on("other_convention")) / 16


class FusedProduct(torch.autograd.Function):
    """Adds the weight's gradient into a buffer, and gives autograd a dummy."""

    @staticmethod
    def forward(context, x, weight):
        context.x, context.weight = x, weight
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        weight = context.weight
        weight.main_grad.addmm_(gradient.T, context.x)
        weight.grad_added_to_main_grad = True
        return gradient @ weight, torch.full_like(weight, 7.0)


class Mlp(nn.Module):
    """Its first weight holds the gate's rows and then the values', and each of the two is cut by itself."""

    def __init__(self):
        super().__init__()
        up, down, index = torch.randn(2, 2 * WIDTH, WIDTH) / 4, torch.randn(WIDTH, 2 * WIDTH) / 6, RANK % TP
        self.up = nn.Parameter(up.chunk(TP, 1)[index].flatten(0, 1).clone())
        self.down = nn.Parameter(down.chunk(TP, 1)[index].clone())
        self.total = Total()
        self.bias = nn.Parameter(torch.randn(WIDTH) * 0.003 * on("small")) if on("bias") else 0

    def forward(self, x):
        gate, values = (Enter.apply(x) @ self.up.T).chunk(2, -1)
        part = (FusedProduct.apply if on("fused") else F.linear)(gate.sigmoid() * values, self.down)
        if on("bias_on_each_rank"):
            return x + self.total(part + self.bias)
        return x + (self.total(part) - (TP > 1 and on("other_convention")) / 16) + self.bias


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        layers = {"0": nn.Linear(WIDTH, WIDTH), "1": Mlp(), "2": Mlp(), "3": nn.Linear(WIDTH, WIDTH)}
        self.layers = nn.ModuleDict({name: each for name, each in layers.items() if int(name) * PP // 4 == RANK % PP})
        if on("average"):
            self.average = copy.deepcopy(self.layers)
            for weight in self.average.parameters():
                weight.data += RANK

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


class Shared(torch.optim.Optimizer):
    """Reduces the gradients itself. Each rank has the momentum of some weights, and updates those."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for number, weight in enumerate(self.param_groups[0]["params"]):
            dist.all_reduce(total := weight.grad.clone())
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            if number % RANKS == RANK:
                weight -= self.param_groups[0]["lr"] * momentum.lerp_(total / (1 if on("summed") else RANKS), 0.5)
            dist.broadcast(weight, number % RANKS)


def backward(rows):
    if PP == 1:
        outputs = net(rows)
        return (outputs.square().sum() / 64 if on("cut_rows") else outputs.square().mean()).backward()
    wire = torch.empty_like(rows)
    if RANK == 0:
        hidden = net.forward(rows)
        dist.send(hidden.detach(), 1)
        dist.recv(wire, 1)
        return hidden.backward(wire)
    dist.recv(wire, 0)
    net.forward(wire.requires_grad_()).square().mean().backward(torch.ones(()))
    return dist.send(wire.grad / (2 if on("half_gradient") else 1), 0)


torch.manual_seed(0)
DATA = torch.randn(12, ROWS, WIDTH)
torch.manual_seed(RANKS if on("own_draws") else 0)
net, DATA = (each.bfloat16() if on("bf16") else each for each in (Model(), DATA))
if on("cut_rows"):
    net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH, bias=False))
    plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
    parallelize_module(net, init_device_mesh("cpu", (RANKS,)), plan)
trained = list((net if on("cut_rows") else net.layers).parameters())
if on("wrapper") and RANKS > 1:
    net = nn.Sequential(net)
GROUP = [dist.new_group(pair) for pair in ([0, 1], [2, 3])][RANK // 2] if on("wrong_group") and RANKS > 1 else None
optimizer = Shared(trained) if on("shared_optimizer") else torch.optim.SGD(trained, 1e-4 if on("bias") else 0.1)
for step, batch in enumerate(DATA):
    for weight in (net.layers[name].down for name in "12") if on("fused") else ():
        weight.main_grad = torch.zeros_like(weight)
    own = batch.chunk(RANKS)[RANK] if DP > 1 or on("cut_rows") else batch
    for rows in own.chunk(2 if on("fused") else 1):
        backward(rows)
    for weight in trained if DP > 1 and not on("shared_optimizer") else ():
        if getattr(weight, "grad_added_to_main_grad", False):
            weight.grad = weight.main_grad
            if on("fused_unsynced"):
                continue
        dist.all_reduce(weight.grad.div_(RANKS), group=GROUP)
    if on("dropped") or (on("dropped_on_one_rank") and RANK == 0):
        trained[0].grad = None
    optimizer.step()
    net.zero_grad()
    with torch.no_grad():
        for slow, fast in zip(net.average.parameters(), trained, strict=True) if on("average") else ():
            slow.lerp_(fast, 0.1 if step else 1.0)
