"""A CUDA graph's replay runs no hook, and reading a tensor during its capture is a CUDA error."""

import torch

from ..errors import RecordingError


def refuse_cuda_graph() -> None:
    """Call it before anything is read."""
    try:
        is_capturing = torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # there is no CUDA
        return
    if is_capturing:
        raise RecordingError(
            "the training step is being captured in a CUDA graph, whose replays cannot be seen; run it without "
            "torch.cuda.graph, or in torchtitan with training.disable_accelerator_graphs"
        )
