"""The same work on stock PyTorch and gloo: python stock.py parity|step SCENARIO PROCESSES

`parity` runs an fp64 and a bf16 reference, then each layout, and compares the gradients. `step` prints the median
seconds of a warm step.
"""

import copy
import json
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as styles
from torch.nn import functional

Options = dict[str, Any]


class Layer(nn.Module):
    def __init__(self, m: Options) -> None:
        super().__init__()
        dim, self.size = m["dim"], m["dim"] // m["heads"]
        shapes = {"q": (dim, dim), "o": (dim, dim), "down": (m["ffn"], dim)}
        shapes |= dict.fromkeys("kv", (dim, m["kv_heads"] * self.size)) | dict.fromkeys(("gate", "up"), (dim, m["ffn"]))
        self.w = nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for width in (dim, dim, self.size, self.size))
        self.enter = nn.ModuleList(nn.Identity() for _ in range(2))  # where TP gathers, and sums gradients

    def forward(self, x: Tensor, turn: Tensor) -> Tensor:
        h = self.enter[0](self.norms[0](x))
        q, k, v = (self.w[name](h).unflatten(2, (-1, self.size)).transpose(1, 2) for name in "qkv")
        q, k = (t * turn.cos() + t.roll(self.size // 2, -1) * turn.sin() for t in (self.norms[2](q), self.norms[3](k)))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.w["o"](mixed.transpose(1, 2).flatten(2))
        h = self.enter[1](self.norms[1](x))
        return x + self.w["down"](functional.silu(self.w["gate"](h)) * self.w["up"](h))  # type: ignore[no-any-return]


class Llama(nn.Module):
    def __init__(self, m: Options) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(m["vocab"], m["dim"]), nn.Linear(m["dim"], m["vocab"], bias=False)
        self.layers, self.norm = nn.ModuleList(Layer(m) for _ in range(m["layers"])), nn.RMSNorm(m["dim"], 1e-5)
        self.half_head = m["dim"] // m["heads"] // 2

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids)
        angles = torch.arange(ids.shape[1])[:, None] * 1e4 ** -(torch.arange(self.half_head) / self.half_head)
        for layer in self.layers:
            x = layer(x, torch.cat([-angles, angles], 1).to(x.dtype))
        return self.head(self.norm(x))  # type: ignore[no-any-return]


def cut_for_tp(model: Llama, mesh: Any, sp: bool) -> None:
    outside = Shard(1) if sp else Replicate()
    plan: dict[str, styles.ParallelStyle] = {
        "embed": styles.RowwiseParallel(input_layouts=Replicate(), output_layouts=outside),
        "head": styles.ColwiseParallel(input_layouts=outside, output_layouts=Replicate()),
        "layers.*.enter.*": styles.PrepareModuleInput(input_layouts=outside, desired_input_layouts=Replicate()),
    }
    for name in ("q", "k", "v", "gate", "up", "o", "down"):
        row = name in ("o", "down")
        plan[f"layers.*.w.{name}"] = styles.RowwiseParallel(output_layouts=outside) if row else styles.ColwiseParallel()
    if sp:
        plan |= dict.fromkeys(("norm", "layers.*.norms.[01]"), styles.SequenceParallel())
    styles.parallelize_module(model, mesh, plan)


class Trainer:
    def __init__(self, scenario: Options, model: Llama, layout: str, dtype: torch.dtype) -> None:
        sizes = {"ddp": 1, "fsdp": 1, "tp": 1} | {
            p.split("=")[0]: int(p.split("=")[1]) for p in layout.split(",") if "=" in p
        }
        self.scenario, self.model, self.call, self.tp = scenario, model, model.__call__, None
        self.parts, self.part = sizes["ddp"] * sizes["fsdp"], dist.get_rank() // sizes["tp"] if "=" in layout else 0
        mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes)) if "=" in layout else None
        if mesh is not None and sizes["tp"] > 1:
            self.tp = mesh.get_group("tp")
            cut_for_tp(model, mesh["tp"], layout.endswith("sp"))
        if mesh is not None and sizes["fsdp"] > 1:
            for unit in (*model.layers, model):
                fully_shard(
                    unit,
                    mesh=mesh["ddp", "fsdp"] if sizes["ddp"] > 1 else mesh["fsdp"],
                    mp_policy=MixedPrecisionPolicy(dtype, torch.float32),
                )
        else:
            model.to(dtype)
            if sizes["ddp"] > 1:
                self.call = nn.parallel.DistributedDataParallel(model).__call__
        self.optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def step(self, keep: bool) -> list[Tensor]:
        """Returns the whole gradients, if asked to keep them."""
        data = self.scenario["data"]
        ids = torch.randint(
            self.scenario["model"]["vocab"],
            (data["batch"], data["sequence"] + 1),
            generator=torch.Generator().manual_seed(0),
        )
        rows = ids.chunk(self.parts)[self.part]
        logits = self.call(rows[:, :-1])
        functional.cross_entropy(
            logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32)), rows[:, 1:].flatten()
        ).backward()
        grads = {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        for name, grad in grads.items():
            if self.tp is not None and name.endswith(("norms.2.weight", "norms.3.weight")):
                dist.all_reduce(grad.to_local() if isinstance(grad, DTensor) else grad, group=self.tp)
        kept = [whole(grad).double() for grad in grads.values()] if keep else []
        norm = torch.stack([whole(torch.linalg.vector_norm(grad)) for grad in grads.values()]).norm().item()
        for grad in grads.values():
            grad.mul_(min(1.0, self.scenario["train"]["max_norm"] / (norm + 1e-6)))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return kept


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()


def parity(scenario: Options, model: Llama) -> None:
    def gradients(layout: str, dtype: torch.dtype) -> list[Tensor]:
        return Trainer(scenario, copy.deepcopy(model), layout, dtype).step(keep=True)

    leads = dist.get_rank() == 0
    truth, reference = (gradients("single", dtype) if leads else [] for dtype in (torch.float64, torch.bfloat16))
    for layout in scenario["layouts"]:
        for exact, plain, sharded in zip(truth, reference, gradients(layout, torch.bfloat16), strict=leads):
            if (sharded - exact).norm() > 8 * (plain - exact).norm():
                raise RuntimeError(f"the stock run under {layout} does not match its reference")


def warm_step(scenario: Options, model: Llama) -> None:
    trainer = Trainer(scenario, model, scenario["layouts"][0], torch.float32)
    seconds = []
    for _ in range(scenario["train"]["steps"]):
        start = time.perf_counter()
        trainer.step(keep=False)
        seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(statistics.median(seconds[2:]))


def worker(rank: int, mode: str, scenario: Options, processes: int, store: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=processes)
    {"parity": parity, "step": warm_step}[mode](scenario, Llama(scenario["model"]))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        count = int(sys.argv[3])
        arguments = (sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), count, f"{folder}/store")
        torch.multiprocessing.spawn(worker, arguments, count)  # type: ignore[attr-defined]
