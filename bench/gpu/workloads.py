"""Training jobs on stock PyTorch and transformers, recorded and then judged against their replay."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import gradparity
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaForCausalLM

VOCAB, ROWS, LENGTH, STEPS = 1021, 8, 256, 2
NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Job:
    layout: str  # ddp, fsdp1, fsdp2 or tp
    precision: str = "fp32"  # or tf32, bf16, fp16: FSDP2's policy, and otherwise autocast
    kernel: str = "MATH"  # an SDPBackend, or "conv" for a convolutional network
    cause: str | None = None  # of the fault to commit
    seed: int = 0

    def __str__(self) -> str:
        return " ".join(filter(None, [self.layout, self.precision, self.kernel.lower(), self.cause]))


class ConvNet(nn.Sequential):
    def __init__(self) -> None:
        blocks = [m for n in (3, 64, 64) for m in (nn.Conv2d(n, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.GELU())]
        super().__init__(*blocks, nn.AvgPool2d(8), nn.Flatten(), nn.Linear(64 * 16, 10))

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.functional.cross_entropy(super().forward(images), labels)}


def make_model(job: Job, device: str) -> nn.Module:
    torch.manual_seed(job.seed)
    if job.kernel == "conv":
        return ConvNet().to(device)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, use_cache=False, **sizes)).to(device)


def make_batch(job: Job, step: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(job.seed * STEPS + step)
    if job.kernel == "conv":
        images = torch.randn(ROWS, 3, 32, 32, generator=generator)
        return {"images": images, "labels": torch.randint(10, (ROWS,), generator=generator)}
    tokens = torch.randint(VOCAB, (ROWS, LENGTH), generator=generator)
    return {"input_ids": tokens, "labels": tokens}


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


def shard(model: nn.Module, job: Job, device: str) -> nn.Module:
    if job.layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if job.layout == "fsdp1":
        return FullyShardedDataParallel(model, device_id=next(model.parameters()).device, use_orig_params=True)
    mesh = init_device_mesh(device, (dist.get_world_size(),), mesh_dim_names=(job.layout,))
    if job.layout == "tp":
        columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
        plan = {f"model.layers.*.{name}_proj": ColwiseParallel() for name in columns}
        plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
        return parallelize_module(model, mesh, plan)
    policy = MixedPrecisionPolicy(NARROW.get(job.precision), reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def attention(job: Job) -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if job.kernel == "conv" else sdpa_kernel(getattr(SDPBackend, job.kernel))


def commit_fault(model: nn.Module, job: Job) -> None:
    gradients = [parameter.grad for parameter in model.parameters()]
    if job.cause == "wrong_scale":
        for gradient in gradients:
            gradient.mul_(2)
    elif job.cause == "double_reduction":
        for gradient in gradients[1:5]:
            dist.all_reduce(gradient.to_local())


def train(job: Job, folder: Path, device: str, sketch: bool = False) -> None:
    model = shard(make_model(job, device), job, device)
    # Under TP, DTensors and plain tensors cannot share a fused step or a norm.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False if job.layout == "tp" else None)
    share = slice(None) if job.layout == "tp" else slice(dist.get_rank(), None, dist.get_world_size())
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=job.precision == "fp16")
    autocast = job.precision in NARROW and job.layout != "fsdp2"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = job.precision == "tf32"
    with gradparity.record(folder, model, optimizer, steps=STEPS, sketch=sketch) as recording:
        for step in range(STEPS):
            batch = {name: rows[share].to(device) for name, rows in make_batch(job, step).items()}
            with attention(job), torch.autocast(device, NARROW.get(job.precision), enabled=autocast):
                loss = model(**batch)["loss"]
            scaler.scale(loss).backward()
            commit_fault(model, job)
            scaler.unscale_(optimizer)
            if job.layout == "fsdp1":
                model.clip_grad_norm_(1.0)
            elif job.layout != "tp":
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            recording.log(loss=loss)


def judge(job: Job, folder: Path, sketched: Path, device: str) -> dict[str, gradparity.Report]:
    """`sketched` is the capture of a second run of the job."""

    def loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        is_truth = next(model.parameters()).dtype == torch.float64  # which no fused kernel takes
        with contextlib.nullcontext() if is_truth else attention(job):
            return model(**batch)["loss"]

    out = folder.with_name(folder.name + "-replay")
    replayed = gradparity.replay(folder, make_model(job, device), loss, out, optimizer=make_optimizer)
    reports = {"measured": replayed.diff(), "dtype": gradparity.diff(replayed.reference, folder)}
    # A factor that all gradients share needs the reference.
    if job.cause != "wrong_scale":
        reports["alone"] = gradparity.inspect(sketched)
    return reports
