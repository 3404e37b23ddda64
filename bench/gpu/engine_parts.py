"""The C++ engine on a GPU."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from host import ROOT, Host, Result, run

RANDOM_SEED, RANDOM_COUNT = 400_000, 300  # nothing was tuned on these
FAULTS = [
    ("missing_sync", "fp32", "missing_sync"),
    ("narrow_reduce", "bf16", "cast_mismatch"),
    ("skipped_collective", "fp32", "collective_mismatch"),
]


def expect(name: str, code: int, pattern: str, *command: object) -> Result:
    status, output = run(*command)
    if status == code and (lines := re.findall(f".*(?:{pattern}).*", output)):
        return Result(name, "ok", lines[-1].strip())
    return Result(name, "failed", f"wanted exit {code} and {pattern!r}, got exit {status}\n{output[-6000:]}")


def mpirun(ranks: int) -> list[object]:
    return ["mpirun", "--oversubscribe", *(["--allow-run-as-root"] if os.geteuid() == 0 else []), "-n", ranks]


def quickstart(host: Host, *flags: str) -> list[object]:
    return [host.program, "run", ROOT / "scenarios" / "quickstart.json", *flags]


def passes_and_names_faults(name: str, command: Sequence[object]) -> Iterator[Result]:
    yield expect(f"{name}: the quickstart", 0, "(?i:pass)", *command)
    for fault, precision, cause in FAULTS:
        flags = ["--layout", "ddp=2", "--precision", precision, "--fault", fault]
        yield expect(f"{name}: {fault} is named", 1, cause, *command, *flags)


def threads(host: Host, _: Path) -> Iterator[Result]:
    yield from passes_and_names_faults(f"{host.device}, threads", quickstart(host, "--device", host.device))
    if not host.gpus:
        yield expect("--device cuda is refused", 3, "cuda", *quickstart(host, "--device", "cuda"))


def mpi(host: Host, _: Path) -> Iterator[Result]:
    command = quickstart(host, "--device", host.device)
    if host.has_backend("mpi"):
        yield from passes_and_names_faults(f"{host.device}, mpi", [*mpirun(4), *command])
    else:
        yield expect("--backend mpi is refused without MPI", 3, "no MPI", *command, "--backend", "mpi")
        yield Result("the mpi back end", "not run", "it was not built, as there is no MPI")


def nccl(host: Host, _: Path) -> Iterator[Result]:
    command = quickstart(host, "--backend", "nccl")
    if not host.has_backend("nccl"):
        yield Result("the nccl back end", "not run", "it was not built, as it needs MPI and a CUDA wheel")
    elif not host.gpus:
        yield expect("nccl is refused without a GPU", 3, "nccl", *mpirun(2), *command, "--layout", "ddp=2")
    else:
        alone = [*command, "--layout", "single"]
        yield expect("nccl: one rank", 0, "(?i:pass)", *mpirun(1), *alone)
        yield expect("nccl: more ranks than GPUs are refused", 3, "a GPU for each", *mpirun(host.gpus + 1), *alone)
        if host.gpus > 1:
            yield expect(
                "nccl: two GPUs", 0, "(?i:pass)", *mpirun(2), *command, "--layout", "ddp=2", "--layout", "tp=2"
            )
        # Ranks that claim a host each may share a GPU. Their data then goes through sockets.
        sharing = ["sh", "-c", 'NCCL_HOSTID=$$ exec "$@"', "sh"] if host.gpus < 4 else []
        name = "nccl, four ranks" + (" on one GPU" if sharing else "")
        yield from passes_and_names_faults(name, [*mpirun(4), *sharing, *command])


def selftest(host: Host, _: Path) -> Iterator[Result]:
    yield expect(f"{host.device}: selftest", 0, "falsely flagged", host.program, "selftest", "--device", host.device)


def random_scenarios(host: Host, _: Path) -> Iterator[Result]:
    flags = ["--device", host.device, "--random", RANDOM_COUNT, "--seed", RANDOM_SEED]
    yield expect(f"{host.device}: random scenarios", 0, "falsely flagged", host.program, "selftest", *flags)
