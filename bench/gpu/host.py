"""The machine that is checked, and the result of one check."""

import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 540  # for any one command
# Every rank is on this machine.
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^tcp,openib,ofi,uct",
}


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["ok", "failed", "not run"]
    detail: str = ""
    figures: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.status:8}{self.name}" + (f": {self.detail}" if self.detail else "")


@dataclass(frozen=True)
class Host:
    program: Path
    gpus: int
    versions: list[str]

    @staticmethod
    def here(program: Path) -> "Host":
        import torch

        os.environ.update(LOOPBACK, GRADPARITY_PROGRAM=str(program))
        return Host(program, torch.cuda.device_count(), run(program, "--version")[1].splitlines())

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    def has_backend(self, name: str) -> bool:
        return any(line.startswith(f"back end {name}") for line in self.versions)

    def describe(self) -> dict[str, Any]:
        import torch

        names = [torch.cuda.get_device_name(index) for index in range(self.gpus)]
        return {"gpus": names, "cores": os.cpu_count(), "torch": torch.__version__, "program": self.versions}


def run(*command: object) -> tuple[int | None, str]:
    """The exit code, which is None after a time-out, and all that was printed."""
    with subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as child:
        try:
            output = child.communicate(timeout=SECONDS)[0]
        except subprocess.TimeoutExpired:
            child.terminate()  # a launcher passes this on to its ranks
            return None, child.communicate()[0]
    return child.returncode, output
