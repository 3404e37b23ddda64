"""Shows a reference one GPU: that of the job's first rank, and so never one that is somebody else's."""

import os
import sys
from pathlib import Path
from typing import Any

_VARIABLE = "CUDA_VISIBLE_DEVICES"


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
