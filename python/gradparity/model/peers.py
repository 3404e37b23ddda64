"""Short notes between ranks, through the rendezvous store. They are no collectives, and so disturb none."""

from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import Store


def store() -> Store:
    return dist.distributed_c10d._get_default_store()


def post(run: str, topic: str, text: str) -> None:
    if dist.get_backend() != "mpi":  # which has no store
        store().set(f"gradparity/{run}/{topic}/{dist.get_rank()}", text)


def read(run: str, topic: str, rank: int, seconds: float) -> str | None:
    """None if that rank has not posted in time."""
    if not _has_store():
        return None
    key = f"gradparity/{run}/{topic}/{rank}"
    try:
        store().wait([key], timedelta(seconds=seconds))
    except RuntimeError:
        return None
    return store().get(key).decode()


_alone: dict[str, int] = {}  # what a process with no store has announced


def settle(run: str, topic: str, text: str) -> str | None:
    """The first text that any rank has offered on the topic, which may be this one. None without a store."""
    if not _has_store():
        return None
    return store().compare_set(f"gradparity/{run}/{topic}", "", text).decode()


def announce(run: str, topic: str, number: int) -> None:
    """For all ranks to see once they have next waited for this one. The first announcement of a topic stands."""
    if settle(run, topic, str(number)) is None and not dist.is_initialized():
        _alone.setdefault(topic, number)


def announced(run: str, topic: str) -> int | None:
    """It waits for nobody."""
    if not _has_store():
        return _alone.get(topic)
    key = f"gradparity/{run}/{topic}"
    try:
        return int(store().get(key)) if store().check([key]) else None
    except RuntimeError:  # another node's launcher has ended the store
        return None


def allow_for_a_slow_rank() -> None:
    """Keeps NCCL's watchdog from ending this process while its next collective waits. The launcher has its own."""
    if not is_alone():
        dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(hours=1))


def is_alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


def _has_store() -> bool:
    return dist.is_initialized() and dist.get_backend() != "mpi"
