"""What the ranks of a launched job tell each other, and where they wait for one another."""

import contextlib
import json
import os
import time
from datetime import timedelta

from ..model import peers
from ..model.mesh import Mesh

_PATIENCE = 10  # seconds
_LONG_WAIT = timedelta(days=1)


def as_on_the_earliest(mesh: Mesh, own: list[int]) -> list[int] | None:
    """The numbers of the rank that asks first; None if they cannot be had. None waits, as others may wait for it."""
    if mesh.world_size == 1:
        return own
    text = peers.settle("", f"size/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", json.dumps(own))
    return None if text is None else json.loads(text)


def post_step(run: str, mesh: Mesh, index: int) -> None:
    """Of the step that begins, so that a stage which falls behind can be named."""
    if mesh.size("pipeline") > 1:
        peers.post(run, "step", str(index))


def count_as_written(run: str, mesh: Mesh) -> None:
    store, key = peers.store(), f"gradparity/{run}/written"
    if store.add(key, 1) == mesh.world_size:
        store.set(f"{key}/all", "")


def wait_for_all(run: str, mesh: Mesh, last_step: int) -> str | None:
    """Returns once every rank has written its capture, or else with the reason why one never will."""
    if mesh.world_size == 1:
        return None
    key = f"gradparity/{run}/written"
    # Another node's launcher may end the store once all have written, which is then no error.
    with contextlib.suppress(RuntimeError, ValueError):
        store = peers.store()
        count_as_written(run, mesh)
        late = time.monotonic() + _PATIENCE
        while not store.check([f"{key}/all"]):
            if time.monotonic() > late:
                if problem := _stage_behind(run, mesh, last_step):
                    return problem
                store.wait([f"{key}/all"], _LONG_WAIT)
            time.sleep(0.02)
    return None


def _stage_behind(run: str, mesh: Mesh, last_step: int) -> str | None:
    """This stage's last step needed every other's, so one that is in an earlier step has missed its update."""
    for rank in range(mesh.world_size if mesh.size("pipeline") > 1 else 0):
        step = peers.read(run, "step", rank, 1)
        if step is not None and int(step) < last_step:
            return (
                f"rank {rank} has not updated its weights since step {step} began, while rank {mesh.rank} has "
                f"finished step {last_step}; see that every stage steps its optimizer"
            )
    return None
