"""The toy model under every wrapper, on four ranks. `launch.py` runs them, and test_recorded_layouts.py judges them."""

import contextlib
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, partial

import gradparity
import torch
import torch.distributed as dist
import torch.nn.functional as F
import toy
from gradparity.model.mesh import find_mesh
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel as DDP

WORLD = 4
SUBLAYERS = ["blocks.?", "blocks.*.up", "blocks.*.down"]


@dataclass
class Job:
    model: nn.Module
    share: tuple[int, int] | None = None  # by default every rank has rows of its own
    loop: dict = field(default_factory=dict)
    record: dict = field(default_factory=dict)
    optimizer: object = toy.adamw


@cache
def mesh_of(**axes):
    return init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def average(model, group=None):
    for parameter in model.parameters():
        dist.all_reduce(local(parameter.grad), group=group)
        local(parameter.grad).div_(dist.get_world_size(group))


def shard(model, mesh, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def flatten(model, **options):
    return FSDP(model, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([toy.Block]), **options)


def fsdp1_clip(model):
    model.clip_grad_norm_(toy.MAX_NORM)


def split(model, mesh, sequence=False):
    between = Shard(1) if sequence else Replicate()
    plan = {
        "embed": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "blocks.*.up": tp.ColwiseParallel(input_layouts=between, use_local_output=False),
        "blocks.*.down": tp.RowwiseParallel(output_layouts=between),
        "head": tp.ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    if sequence:
        plan["blocks.*.norm"] = tp.SequenceParallel()
    return tp.parallelize_module(model, mesh, plan)


def whole_norm_clip(model, group=None):
    """A hand-written clip, as meshes that differ between parameters need. `group` shards the plain tensors."""
    squares = {True: torch.zeros(()), False: torch.zeros(())}
    for name, p in model.named_parameters():
        squares[is_cut(name)] += (p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad).square().sum()
    if group:
        dist.all_reduce(squares[True], group=group)
    coefficient = min(1.0, toy.MAX_NORM / (float(sum(squares.values()).sqrt()) + 1e-6))
    for parameter in model.parameters():
        local(parameter.grad).mul_(coefficient)


def is_cut(name):
    return ".up." in name or name.endswith("down.weight")


class HandSplitBlock(nn.Module):
    """Megatron's pair of linear layers. The hidden units lie in two sections, as those of a fused weight do."""

    SECTIONS = (14, 8)

    def __init__(self, block, group):
        super().__init__()
        self.norm, self.up, self.down, self.group = block.norm, block.up, block.down, group
        sections = torch.arange(toy.HIDDEN).split(self.SECTIONS)
        mine = torch.cat([section.chunk(group.size())[group.rank()] for section in sections])
        self.up.weight, self.up.bias = nn.Parameter(self.up.weight[mine]), nn.Parameter(self.up.bias[mine])
        self.down.weight = nn.Parameter(self.down.weight[:, mine])

    def forward(self, x):
        normed = self.norm(x)
        normed.register_hook(self.summed)
        partial_sum = F.linear(F.gelu(self.up(normed)), self.down.weight)
        return x + (partial_sum - partial_sum.detach()) + self.summed(partial_sum.detach()) + self.down.bias

    def summed(self, tensor):
        tensor = tensor.clone()
        dist.all_reduce(tensor, group=self.group)
        return tensor


def by_hand():
    mesh, model = mesh_of(rows=2, heads=2), toy.Model()
    groups = {name: mesh.get_group(name) for name in ("rows", "heads")}
    model.blocks = nn.Sequential(*(HandSplitBlock(block, groups["heads"]) for block in model.blocks))

    def placement(name, tensor):
        if is_cut(name):
            return gradparity.Split("heads", dim=int("down" in name), sections=HandSplitBlock.SECTIONS)

    return Job(
        model,
        (mesh.get_local_rank("rows"), 2),
        {"sync": partial(average, group=groups["rows"]), "clip": partial(whole_norm_clip, group=groups["heads"])},
        {"mesh": groups, "roles": {"heads": "tensor"}, "placement": placement},
    )


def ddp_accumulating():
    model = DDP(toy.Model(), gradient_as_bucket_view=True)
    return Job(
        model, loop={"microbatches": 2, "context": lambda last: contextlib.nullcontext() if last else model.no_sync()}
    )


def ddp_inside_fsdp():
    model = toy.Model()
    adapter = model.blocks[1] = DDP(model.blocks[1])
    for index in (0, 2):
        fully_shard(model.blocks[index], mesh=mesh_of(fsdp=4))
    fully_shard(model, mesh=mesh_of(fsdp=4), ignored_params=set(adapter.parameters()))
    return Job(model, loop={"clip": whole_norm_clip})


def checkpointed_and_compiled():
    model = toy.Model()
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    model.blocks[1] = checkpoint_wrapper(model.blocks[1], CheckpointImpl.REENTRANT)
    model.blocks[2] = torch.compile(model.blocks[2], backend="aot_eager", fullgraph=True)
    return Job(shard(model, mesh_of(fsdp=4)), record={"activations": "blocks.?"})


def fsdp_over_tp(sequence):
    mesh = mesh_of(dp=2, tp=2)
    model = shard(split(toy.Model(), mesh["tp"], sequence), mesh["dp"])
    return Job(model, (mesh.get_local_rank("dp"), 2), {"clip": whole_norm_clip}, {"activations": SUBLAYERS})


def fsdp1_over_tp():
    mesh = mesh_of(dp=2, tp=2)
    model = flatten(split(toy.Model(), mesh["tp"]), device_mesh=mesh["dp"], use_orig_params=True)
    return Job(model, (mesh.get_local_rank("dp"), 2), {"clip": None})


def ddp_over_tp():
    mesh = mesh_of(dp=2, tp=2)
    model = split(toy.Model(), mesh["tp"])
    return Job(DDP(model, device_mesh=mesh["dp"]), (mesh.get_local_rank("dp"), 2), {"clip": None})


def tensor_parallel(sequence):
    model = split(toy.Model(), init_device_mesh("cpu", (WORLD,)), sequence)
    return Job(model, (0, 1), {} if sequence else {"clip": whole_norm_clip}, {"activations": SUBLAYERS})


def inner_module_called():
    model = DDP(toy.Model())
    model.forward = model.module.forward
    return Job(model)


def never_reduced(**options):
    model = flatten(toy.Model(), **options)
    return Job(model, loop={"context": lambda _: model.no_sync(), "clip": None, "steps": 1}, optimizer=Idle)


class Idle(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})

    def step(self):
        pass


def scaled_then_clipped_by_hand(model):
    for parameter in model.parameters():
        parameter.grad.mul_(3)


def zero(model):
    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-2, foreach=False)


BF16 = torch.bfloat16
HYBRID = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}
JOBS = {
    "plain": lambda: Job(toy.Model(), loop={"sync": average}),
    "ddp": lambda: Job(DDP(toy.Model()), record={"activations": SUBLAYERS}),
    "ddp_accumulating": ddp_accumulating,
    "ddp_compiled": lambda: Job(DDP(torch.compile(toy.Model(), backend="aot_eager", fullgraph=True))),
    "ddp_zero": lambda: Job(DDP(toy.Model()), optimizer=zero),
    "ddp_over_tp": ddp_over_tp,
    "fsdp1": lambda: Job(flatten(toy.Model()), loop={"clip": fsdp1_clip}),
    "fsdp1_original": lambda: Job(flatten(toy.Model(), use_orig_params=True), loop={"clip": fsdp1_clip}),
    "fsdp1_tied": lambda: Job(flatten(toy.Model(tied=True)), loop={"clip": fsdp1_clip, "microbatches": 2}),
    "fsdp1_hybrid": lambda: Job(
        flatten(toy.Model(), device_mesh=mesh_of(replicate=2, shard=2), **HYBRID), loop={"clip": fsdp1_clip}
    ),
    "fsdp1_bf16": lambda: Job(
        flatten(toy.Model(), mixed_precision=MixedPrecision(BF16, torch.float32)), loop={"clip": fsdp1_clip}
    ),
    "fsdp1_over_tp": fsdp1_over_tp,
    "fsdp2": lambda: Job(shard(toy.Model(), mesh_of(fsdp=4)), loop={"microbatches": 2}),
    "fsdp2_tied": lambda: Job(shard(toy.Model(tied=True), None)),
    "fsdp2_hybrid": lambda: Job(shard(toy.Model(), mesh_of(replicate=2, shard=2))),
    "fsdp2_bf16": lambda: Job(shard(toy.Model(), mesh_of(fsdp=4), mp_policy=MixedPrecisionPolicy(BF16, torch.float32))),
    "fsdp2_wrapped": checkpointed_and_compiled,
    "ddp_inside_fsdp": ddp_inside_fsdp,
    "tp": partial(tensor_parallel, False),
    "tp_sp": partial(tensor_parallel, True),
    "fsdp_tp": partial(fsdp_over_tp, False),
    "fsdp_tp_sp": partial(fsdp_over_tp, True),
    "by_hand": by_hand,
    "shards_averaged": lambda: Job(flatten(toy.Model()), loop={"sync": average, "clip": fsdp1_clip}),
    "inner_module_called": inner_module_called,
    "fsdp1_never_reduced": never_reduced,
    "fsdp1_local_norm": lambda: Job(flatten(toy.Model(), use_orig_params=True)),
    "replicas_not_reduced": lambda: Job(shard(toy.Model(), mesh_of(replicate=2, shard=2)["shard"])),
    "scale_behind_hand_clip": lambda: Job(
        DDP(toy.Model()), loop={"sync": scaled_then_clipped_by_hand, "clip": whole_norm_clip}
    ),
    "narrow_reduce": lambda: Job(
        shard(toy.Model(), mesh_of(fsdp=4), mp_policy=MixedPrecisionPolicy(BF16)),
        record={"precision": {"reduce": "fp32"}},
    ),
}


def run(make, folder):
    """Trains without the recorder, with it, and with sketches. All must give the same bits, by as many collectives."""
    outcomes = []
    for recorded in (None, folder, folder.with_suffix(".sketched")):
        job = make()
        optimizer = job.optimizer(job.model)
        loop = {"share": job.share or (dist.get_rank(), WORLD), "steps": 2, **job.loop}
        recording = gradparity.record(
            recorded or folder, job.model, optimizer, steps=loop["steps"], sketch=recorded != folder, **job.record
        )
        before = collectives_so_far()
        with recording if recorded else contextlib.nullcontext():
            log = partial(recording.log, max_norm=toy.MAX_NORM if loop.get("clip", True) else None)
            toy.train(job.model, optimizer, log if recorded else None, **loop)
        outcomes.append(([local(p).detach() for p in job.model.parameters()], collectives_so_far() - before))
    (plain, plain_calls), *watched = outcomes
    return {
        "identical": all(all(map(torch.equal, plain, weights)) for weights, _ in watched),
        "extra_collectives": sum(abs(calls - plain_calls) for _, calls in watched),
    }


def collectives_so_far():
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def refusal(folder, **options):
    try:
        with gradparity.record(folder, toy.Model(), **options):
            pass
    except gradparity.InputError as error:
        return str(error)


def named_axes(folder):
    """Returns each mesh's first axis, where only its name says what it is."""
    meshes = {name: find_mesh([], [], mesh_of(**{name: 2, "dp": 2}), {}) for name in ("pp", "cp", "ep")}
    return {name: [mesh.axes[0].role, mesh.axes[0].experts] for name, mesh in meshes.items()}


def folder_in_use(folder):
    dist.barrier()
    return refusal(folder.with_name("ddp"))


def clip_between_updates(folder):
    """Returns the norms of two clips, of which the second follows the first optimizer's step."""
    model = shard(toy.Model(), mesh_of(fsdp=4))
    parts = [list(model.blocks.parameters()), [model.embed.weight, model.head.weight]]
    optimizers, norms = [torch.optim.SGD(part, foreach=False) for part in parts], []
    with gradparity.record(folder, model, optimizers):
        toy.loss_of(model).backward()
        for part, optimizer in zip(parts, optimizers, strict=True):
            norms.append(nn.utils.clip_grad_norm_(part, toy.MAX_NORM, foreach=False))
            optimizer.step()
    return [norm.full_tensor().item() for norm in norms]


def one_rank_raises(folder):
    """The last case, since it leaves the group out of step."""
    model = DDP(toy.Model())
    optimizer = toy.adamw(model)

    def sync(_):
        if dist.get_rank() == 2:
            raise ZeroDivisionError("the user's own")
        dist.monitored_barrier(timeout=timedelta(seconds=2))

    try:
        with gradparity.record(folder, model, optimizer):
            toy.train(model, optimizer, share=(dist.get_rank(), WORLD), sync=sync)
    except Exception as error:
        return type(error).__name__


CASES = {name: partial(run, make) for name, make in JOBS.items()}
CASES |= {case.__name__: case for case in (named_axes, folder_in_use, clip_between_updates, one_rank_raises)}
