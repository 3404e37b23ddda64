"""`gradparity check` on an unedited script whose tensors are on the GPU."""

import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from engine_parts import expect
from host import Host, Result


def torchrun(ranks: int) -> list[object]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    return [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node", ranks]


def check(host: Host, scratch: Path) -> Iterator[Result]:
    jobs = [(2, "ddp gloo", []), (2, "ddp gloo unwrapped", ["--no-reference"])]
    jobs += [(2, "fsdp2 nccl", ["--sketch"]), (1, "ddp nccl", [])] if host.gpus else [(2, "fsdp2 gloo", ["--sketch"])]
    for index, (ranks, arguments, flags) in enumerate(jobs):
        job = [*torchrun(ranks), Path(__file__).with_name("train.py"), *arguments.split()]
        wanted = (1, "missing_sync") if "unwrapped" in arguments else (0, "(?i:pass)")
        name = " ".join([f"{host.device}: check", *flags, f"of {arguments} x {ranks}"])
        yield expect(name, *wanted, host.program, "check", "--out", scratch / str(index), *flags, "--", *job)
