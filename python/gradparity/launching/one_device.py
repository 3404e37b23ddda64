"""Shows a run one GPU, and never somebody else's: to a reference one of the job's, or to all ranks the same."""

import os
import sys
from pathlib import Path
from typing import Any

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_ALONE_ON_A_NODE = dict.fromkeys(("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"), "0")
_ALONE_ON_A_NODE |= dict.fromkeys(("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"), "1")


def device_of(tensor: Any) -> dict[str, str]:
    """For a job's status: the GPU that holds the tensor, as the variable names it."""
    if tensor.device.type != "cuda":
        return {}
    visible, index = os.environ.get(_VARIABLE), tensor.device.index
    return {"device": str(index) if visible is None else visible.split(",")[index].strip()}


def show_only(device: str | None, in_launcher: bool = False) -> None:
    """accelerate's launcher sees them all, since it starts no process group otherwise, until it starts its workers."""
    words = [Path(word).name for word in sys.orig_argv[:4]]
    if device is not None and (in_launcher or not any(word.startswith("accelerate") for word in words)):
        os.environ[_VARIABLE] = device


def share_one() -> None:
    """NCCL refuses two ranks on one card, unless each seems to be alone on a node. They then talk over loopback."""
    os.environ[_VARIABLE] = os.environ.get(_VARIABLE, "0").split(",")[0]
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")
    os.environ.update({name: value for name, value in _ALONE_ON_A_NODE.items() if name in os.environ})
    _name_own_node()
    os.register_at_fork(after_in_child=_name_own_node)


def _name_own_node() -> None:
    os.environ["NCCL_HOSTID"] = f"gradparity-{os.getpid()}"
