"""The recorder on CUDA tensors, and the noise of correct runs against the noise model."""

import datetime
import json
import os
import shutil
import traceback
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from host import Host, Result

SEEDS = 3


def layouts(host: Host, scratch: Path) -> Iterator[Result]:
    from workloads import Job

    jobs = [Job(layout) for layout in ("ddp", "fsdp1", "fsdp2", "tp") if host.gpus or layout != "fsdp1"]
    jobs += [Job("ddp", "fp16"), Job("fsdp2", "bf16")]
    faulty = [Job("ddp", cause="wrong_scale"), Job("fsdp2", cause="double_reduction")]
    yield from launch(host, scratch, "gloo", 2, jobs + faulty)
    if host.gpus:
        yield from launch(host, scratch, "nccl", 1, [*jobs, faulty[0]])
        yield from launch(host, scratch, "nccl", 2, jobs + faulty)


def noise(host: Host, scratch: Path) -> Iterator[Result]:
    from workloads import Job

    jobs = [Job("ddp", precision, "conv") for precision in ("fp32", "tf32", "bf16")]
    if host.gpus:
        fused = [(precision, "EFFICIENT_ATTENTION") for precision in ("fp32", "tf32", "bf16")]
        fused += [("tf32", "MATH"), ("bf16", "FLASH_ATTENTION"), ("bf16", "CUDNN_ATTENTION")]
        jobs += [Job(layout, *each) for layout in ("fsdp2", "tp") for each in fused]
        jobs.append(Job("ddp", "fp16", "FLASH_ATTENTION"))
    backend = "nccl" if host.gpus else "gloo"
    yield from launch(host, scratch, backend, 2, [replace(job, seed=seed) for job in jobs for seed in range(SEEDS)])


def launch(host: Host, scratch: Path, backend: str, ranks: int, jobs: list[Any]) -> Iterator[Result]:
    """Runs the jobs in one set of processes. Jobs that differ only in their seed give one result."""
    folder = scratch / f"{backend}{ranks}"
    folder.mkdir()
    paths = [folder / f"{index}.json" for index in range(len(jobs))]
    while pending := {index: job for index, job in enumerate(jobs) if not paths[index].exists()}:
        crash = spawn(host, folder, backend, ranks, pending)
        # A crash is charged to the last job that began, or to all if none did. The others get new processes.
        unjudged = [index for index in pending if not paths[index].exists()]
        for index in [index for index in unjudged if (folder / str(index)).exists()][-1:] or unjudged:
            paths[index].write_text(json.dumps({"problems": [crash]}))
        for index in unjudged:
            shutil.rmtree(folder / str(index), ignore_errors=True)
    outcomes = defaultdict(list)
    for job, path in zip(jobs, paths, strict=True):
        outcomes[str(job)].append(json.loads(path.read_text()))
    for name, seeds in outcomes.items():
        problems = [problem for seed in seeds for problem in seed["problems"]]
        keys = dict.fromkeys(key for seed in seeds for key in seed.get("shares", {}))
        shares = {key: max(seed.get("shares", {}).get(key, 0) for seed in seeds) for key in keys}
        nearest = max(shares, key=shares.__getitem__, default=None)
        detail = "\n".join(problems[:2]) or (nearest and f"{shares[nearest]:.0%} of its bound ({nearest})") or ""
        name = f"{host.device}, {backend} x {ranks}: {name}"
        yield Result(name, "failed" if problems else "ok", detail, {"seeds": len(seeds), "shares": shares})


def spawn(host: Host, folder: Path, backend: str, ranks: int, jobs: dict[int, Any]) -> str:
    """How the processes crashed, if they did."""
    import torch.multiprocessing

    (folder / "store").unlink(missing_ok=True)
    try:
        torch.multiprocessing.spawn(run_jobs, (host, folder, backend, ranks, jobs), ranks)
    except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
        return str(error)
    return ""


def run_jobs(rank: int, host: Host, folder: Path, backend: str, ranks: int, jobs: dict[int, Any]) -> None:
    import torch
    import torch.distributed as dist
    import workloads

    shares_gpu = host.gpus < ranks
    os.environ["LOCAL_RANK"] = str(0 if shares_gpu else rank)
    if shares_gpu:
        os.environ["NCCL_HOSTID"] = str(rank)  # NCCL lets ranks share a GPU only if they claim different hosts
    if host.gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # Naming both devices keeps a DeviceMesh from starting NCCL beside gloo.
    backends = f"cpu:gloo,cuda:{backend}" if host.gpus else backend
    dist.init_process_group(backends, f"file://{folder}/store", datetime.timedelta(seconds=90), ranks, rank)
    for index, job in jobs.items():
        capture, sketched = (folder / str(index) / name for name in ("capture", "sketched"))
        capture.parent.mkdir(exist_ok=True)
        try:
            workloads.train(job, capture, host.device)
            workloads.train(job, sketched, host.device, sketch=True)
            dist.all_reduce(torch.zeros(1))  # every rank has written its files
            if rank != index % ranks:
                continue
            outcome = weigh(job, workloads.judge(job, capture, sketched, host.device))
        except Exception:
            outcome = {"problems": [traceback.format_exc()]}
        (folder / f"{index}.json").write_text(json.dumps(outcome))
        shutil.rmtree(capture.parent, ignore_errors=True)
    dist.destroy_process_group()


def weigh(job: Any, reports: dict[str, Any]) -> dict[str, Any]:
    """What is wrong with the verdicts, and for a correct job the most of its bound that each kind of key took."""
    problems = [str(r) for r in reports.values() if (r.cause != job.cause if job.cause else not r.passed)]
    shares: dict[str, float] = defaultdict(float)
    for bounds, report in reports.items():
        for tensor in report.runs[0].tensors:
            if tensor.bound > 0 and not job.cause:
                key = f"{tensor.key.partition('/')[0]}, {bounds}"
                shares[key] = max(shares[key], round(tensor.error / tensor.bound, 3))
    return {"problems": problems, "shares": shares}
