"""Jobs on four ranks with no reference. `launch.py` runs them, and test_recorded_balance.py judges them."""

import contextlib
from dataclasses import dataclass, field
from functools import partial

import gradparity
import torch
import torch.distributed as dist
import torch.nn.functional as F
import toy
from layout_cases import BF16, WORLD, average, flatten, local, mesh_of, shard, split
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from transformers import ResNetConfig, ResNetForImageClassification

TARGET = "blocks.1.down.weight"


def nothing(*_):
    pass


def target(model):
    return next(weight for name, weight in model.named_parameters() if name.endswith(TARGET))


def language_loss(model, seed):
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(toy.VOCAB, (2, 4, toy.LENGTH), generator=generator)
    return toy.token_loss(model(tokens), labels)


def image_loss(model, seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(4, 3, 16, 16, generator=generator)
    return F.cross_entropy(model(images).logits, torch.randint(5, (4,), generator=generator))


@dataclass
class Loop:
    """A correct loop, with places for faults."""

    wrap: object = DDP
    make: object = toy.Model
    loss: object = language_loss
    microbatches: int = 1
    data_rank: object = dist.get_rank
    context: object = lambda model, last: contextlib.nullcontext()
    after_microbatch: object = nothing
    before_update: object = nothing
    optimizer: object = toy.adamw
    clear: object = lambda model: model.zero_grad()
    scaled: bool = False
    step: object = lambda scaler, optimizer: scaler.step(optimizer)
    record: dict = field(default_factory=dict)

    def __call__(self, folder):
        model = self.wrap(self.make())
        optimizer = self.optimizer(model)
        scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=self.scaled)
        torch.manual_seed(dist.get_rank())  # for dropout
        with gradparity.record(folder, model, optimizer, steps=2, sketch=True, **self.record):
            for step in range(2):
                for index in range(self.microbatches):
                    with self.context(model, index == self.microbatches - 1):
                        loss = self.loss(model, (step * WORLD + self.data_rank()) * 100 + index) / self.microbatches
                        scaler.scale(loss).backward()
                    self.after_microbatch(model, index)
                self.before_update(model)
                self.step(scaler, optimizer)
                scaler.update(256.0 * (step + 2))
                self.clear(model)


def fsdp2(model, reduce=None):
    policy = MixedPrecisionPolicy(BF16, reduce) if reduce else MixedPrecisionPolicy()
    return shard(model, mesh_of(fsdp=WORLD), mp_policy=policy)


mixed = partial(fsdp2, reduce=torch.float32)


def resnet():
    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 5}
    return ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))


def with_dropout():
    model = toy.Model()
    model.blocks[1].up = nn.Sequential(model.blocks[1].up, nn.Dropout(0.3))
    return model


def recomputed(reentrant):
    """One block runs twice, as a looped transformer's does."""
    model = toy.Model(tied=True)
    block = model.blocks[1].forward
    model.blocks[1].forward = lambda x: checkpoint(
        block, checkpoint(block, x, use_reentrant=reentrant), use_reentrant=reentrant
    )
    return model


def no_sync(model, last):
    return contextlib.nullcontext() if last else model.no_sync()


@contextlib.contextmanager
def deferred(model, last):
    model.set_requires_gradient_sync(last)
    yield


def autocast(dtype):
    return lambda *_: torch.autocast("cpu", dtype)


def compressed(model):
    model = DDP(model)
    # The stock hook, under another name: DDP keeps its own for NCCL.
    model.register_comm_hook(None, lambda state, bucket: bf16_compress_hook(state, bucket))
    return model


def scale(factor, ranks=range(WORLD), every=False):
    def change(model, *_):
        for weight in model.parameters() if every else [target(model)]:
            local(weight.grad).mul_(factor if dist.get_rank() in ranks else 1)

    return change


def between(change, at=None):
    """After that microbatch, or after all but the third."""
    return lambda model, index: change(model) if index == at or (at is None and index < 2) else None


def sum_again(model, every=False):
    for weight in model.parameters() if every else [target(model)]:
        dist.all_reduce(local(weight.grad))


def average_the_others(model):
    kept = target(model).grad.clone()
    average(model)
    target(model).grad = kept


def round_to_bf16(model, *_):
    for weight in model.parameters():
        local(weight.grad).copy_(local(weight.grad).to(BF16))


def drop(model):
    target(model).grad = None


def without_target(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight is not target(model)], lr=1e-2)


def local_clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), toy.MAX_NORM, foreach=False)


def hand_clip(model):
    shards = [local(weight.grad) for weight in model.parameters()]
    torch._foreach_mul_(shards, 0.01 / torch.stack([shard.norm() for shard in shards]).norm())


def after_norm(change):
    def measure_then_change(model):
        nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
        change(model)

    return measure_then_change


def plain(model):
    return model


CORRECT = {
    "ddp": Loop(),
    "one_microbatch": Loop(mixed),
    "norm_only": Loop(before_update=after_norm(nothing)),
    "mean_after_norm": Loop(plain, before_update=after_norm(average)),
    "by_value": Loop(
        fsdp2, before_update=lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=False)
    ),
    "some_clipped": Loop(before_update=lambda model: nn.utils.clip_grad_norm_(model.module.blocks.parameters(), 0.1)),
    "resnet": Loop(make=resnet, loss=image_loss),
    "resnet_own_buffers": Loop(plain, resnet, image_loss, before_update=average),
    "dropout": Loop(mixed, with_dropout, microbatches=2),
    "no_sync": Loop(microbatches=3, context=no_sync),
    "always_sync": Loop(microbatches=3),
    "deferred": Loop(mixed, microbatches=3, context=deferred),
    "many_microbatches": Loop(fsdp2, microbatches=20),
    "loss_scaling": Loop(microbatches=2, context=autocast(torch.float16), scaled=True),
    "autocast": Loop(context=autocast(BF16)),
    "recomputed": Loop(fsdp2, partial(recomputed, False)),
    "recomputed_reentrant": Loop(plain, partial(recomputed, True), before_update=average),
    "compiled": Loop(lambda model: torch.compile(DDP(model), backend="aot_eager")),
    "sequence_parallel": Loop(
        lambda model: split(model, mesh_of(tp=WORLD), sequence=True), data_rank=lambda: 0, microbatches=2
    ),
    "fsdp2_bf16_reduce": Loop(partial(fsdp2, reduce=BF16), microbatches=2),
    "fsdp1_bf16_reduce": Loop(partial(flatten, mixed_precision=MixedPrecision(BF16, BF16)), microbatches=2),
}
FAULTY = {
    "never_synced": Loop(plain, before_update=average_the_others),
    "no_sync_throughout": Loop(microbatches=2, context=lambda model, _: model.no_sync()),
    "summed_after_ddp": Loop(before_update=sum_again),
    "all_summed_after_ddp": Loop(before_update=partial(sum_again, every=True)),
    "shards_summed": Loop(mixed, before_update=sum_again),
    "never_cleared": Loop(mixed, clear=nothing),
    "dropped": Loop(mixed, before_update=drop),
    "slightly_scaled": Loop(mixed, before_update=scale(1 + 1e-5)),
    "scaled_in_bf16": Loop(partial(fsdp2, reduce=BF16), microbatches=2, before_update=scale(1.02)),
    "one_shard_scaled": Loop(mixed, before_update=scale(1.5, [2], every=True)),
    "one_replica_scaled": Loop(before_update=scale(1.5, [1], every=True)),
    "compressed": Loop(compressed, record={"precision": {"reduce": "fp32"}}),
    "narrow_accumulation": Loop(mixed, microbatches=3, after_microbatch=between(round_to_bf16)),
    "microbatch_lost": Loop(mixed, microbatches=3, after_microbatch=between(scale(0), at=0)),
    "microbatches_rescaled": Loop(microbatches=3, context=no_sync, after_microbatch=between(scale(0.5, every=True))),
    "local_norm": Loop(partial(flatten, use_orig_params=True), before_update=local_clip),
    "left_out_of_the_optimizer": Loop(optimizer=without_target),
    "summed_after_norm": Loop(before_update=after_norm(sum_again)),
    "hand_clip_of_shards": Loop(fsdp2, before_update=hand_clip),
    "scaler_bypassed": Loop(scaled=True, step=lambda _, optimizer: optimizer.step()),
    "same_rows": Loop(data_rank=lambda: 0),
}
CASES = CORRECT | FAULTY
CASES["no_balance"] = Loop(record={"balance": False})
CASES["little_recorded"] = Loop(data_rank=lambda: 0, record={"include": "grad/*", "exclude": f"grad/{TARGET}"})
CASES["ddp_scaled_on_purpose"] = Loop(before_update=scale(0.1))
CASES["fsdp_scaled_on_purpose"] = Loop(fsdp2, before_update=scale(0.1))
