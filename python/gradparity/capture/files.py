"""Capture files: their names and headers, and the folder that holds one run's."""

import itertools
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..errors import InputError

FORMAT = 1
LENGTH_BYTES = 8  # a safetensors file starts with the length of its header

# The kinds of key, in the order in which a step produces them. Only a replay reads the second to the fourth.
KINDS = (
    *("input", "argument", "microbatch", "routing", "param", "buffer", "state", "activation"),
    *("tokens", "microbatch_tokens", "loss", "microbatch_loss", "activation_grad", "input_grad", "local_grad"),
    *("grad", "grad_norm", "clipped", "updated", "updated_buffer"),
)
WHOLE_MODEL = "(model)"  # stands in a key where a module's name would

_FILE_NAME = re.compile(r"step(\d+)\.rank(\d+)\.safetensors")
_distributed_runs = itertools.count()


def file_name(step: int, rank: int) -> str:
    return f"step{step}.rank{rank}.safetensors"


def list_files(folder: Path) -> dict[tuple[int, int], Path]:
    """The capture files in a folder, by step and rank."""
    found = ((_FILE_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return {(int(match[1]), int(match[2])): path for match, path in found if match}


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Any], int]:
    """A file's capture header, its table of stored tensors, and where their bytes start."""
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(LENGTH_BYTES), "little")
            if size > os.fstat(file.fileno()).st_size:
                raise ValueError("its header runs past the end")
            stored = json.loads(file.read(size))
        header = json.loads(stored.pop("__metadata__")["gradparity"])
        if header["format"] != FORMAT:
            raise ValueError(f"it has format {header['format']}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a capture file of format {FORMAT}: {error}") from None
    return header, stored, LENGTH_BYTES + size


def new_run_id(world_size: int, name: str = "") -> str:
    """A string that the ranks of this recording share. Without a `name`, they must begin theirs in one order.

    The first rank to arrive leaves it in the rendezvous store. That is no collective, and waits for no other rank.
    """
    proposal = uuid.uuid4().hex
    if world_size == 1:
        return proposal
    # torchrun keeps its store when it restarts the workers.
    key = f"gradparity/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name or next(_distributed_runs)}"
    if dist.get_backend() == "mpi":  # which has no store, but a launcher that names the job
        job = [os.environ.get(name, "") for name in ("PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")]
        return uuid.uuid5(uuid.NAMESPACE_OID, "/".join([*job, key])).hex
    return dist.distributed_c10d._get_default_store().compare_set(key, "", proposal).decode()


def claim_folder(folder: Path, run: str, overwrite: bool) -> None:
    """Makes sure that the folder exists and holds no capture but this run's, which faster ranks may have begun."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in list_files(folder).values():
            if _run_of(path) == run:
                continue
            if not overwrite:
                raise InputError(
                    f"{folder} holds an earlier capture ({path.name}); choose another folder, or pass overwrite=True"
                )
            path.unlink(missing_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError("no permission to write there")
    except OSError as error:
        raise InputError(f"cannot record into {folder}: {error.strerror or error}") from None


def _run_of(path: Path) -> object:
    try:
        return read_header(path)[0].get("run")
    except InputError:
        return None
