"""Short notes between ranks, through the rendezvous store. They are no collectives, and so disturb none."""

from datetime import timedelta

import torch.distributed as dist


def post(run: str, topic: str, text: str) -> None:
    if dist.get_backend() != "mpi":  # which has no store
        dist.distributed_c10d._get_default_store().set(f"gradparity/{run}/{topic}/{dist.get_rank()}", text)


def read(run: str, topic: str, rank: int, seconds: float) -> str | None:
    """None if that rank has not posted in time."""
    if dist.get_backend() == "mpi":
        return None
    store, key = dist.distributed_c10d._get_default_store(), f"gradparity/{run}/{topic}/{rank}"
    try:
        store.wait([key], timedelta(seconds=seconds))
    except RuntimeError:
        return None
    return store.get(key).decode()
