"""Makes a command that starts its own ranks start one. harness/launch/one_process.cpp does so for other launchers."""

import ctypes
import inspect
import linecache
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from ..patching import Patches, when_imported
from .one_device import show_only

# How scripts call their number of ranks.
_COUNTS = re.compile(r"world|n(um)?_?(procs?|processes|gpus?|ranks|replicas|devices)|(gpu|device|process)_count", re.I)
_NOT_THE_SCRIPT = ("gradparity", "torch", "multiprocessing")
_LIGHTNING = {
    f"{package}.{module}": connector
    for packages, module, connector in (
        (
            ("lightning.pytorch", "pytorch_lightning"),
            "trainer.connectors.accelerator_connector",
            "_AcceleratorConnector",
        ),
        (("lightning.fabric", "lightning_fabric"), "connector", "_Connector"),
    )
    for package in packages
}


def start_one(device: str | None, give_up: Callable[[str], None]) -> None:
    wrap = partial(Patches().wrap, traceable=True)

    def on(module: str, owner: str, name: str, around: Callable[..., Any]) -> None:
        when_imported(module, lambda loaded: wrap(getattr(loaded, owner) if owner else loaded, name, around))

    on("torch.distributed.launcher.api", "", "launch_agent", partial(_launch_one, device))
    on("torch.multiprocessing.spawn", "", "start_processes", _spawn_one)
    on("torch.distributed.distributed_c10d", "", "init_process_group", partial(_group_of_one, give_up))
    for module, connector in _LIGHTNING.items():
        on(module, connector, "__init__", _connect_one)


def _launch_one(device: str | None, launch: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """torchrun, wherever in the command it is called, and what else builds on it."""
    config.min_nodes = config.max_nodes = config.nproc_per_node = 1
    show_only(device, in_launcher=True)
    return launch(config, *args, **kwargs)


def _with(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], **values: Any) -> Any:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.arguments.update(values)
    return function(*bound.args, **bound.kwargs)


def _spawn_one(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _with(start, args, kwargs, nprocs=1)


def _connect_one(connect: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    _with(connect, args, kwargs, devices=1, num_nodes=1)


def _group_of_one(give_up: Callable[[str], None], init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A script that names its number of ranks itself would go on to compute with it, so its variables are changed."""
    given = inspect.signature(init).bind(*args, **kwargs).arguments
    rank, ranks = (given.get(name, -1) for name in ("rank", "world_size"))
    rank, ranks = (
        int(os.environ.get(name, 0)) if own < 0 else own for name, own in (("RANK", rank), ("WORLD_SIZE", ranks))
    )
    if ranks <= 1:
        return init(*args, **kwargs)
    while rank > 0:
        time.sleep(3600)  # until the launcher ends it; its parent may be waiting for it
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    frames = [frame for frame in frames if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_SCRIPT]
    lines = "".join(linecache.getline(frames[0].f_code.co_filename, frames[0].f_lineno + more) for more in range(8))
    passed = {name.rpartition(".")[2] for name in re.findall(r"world_size\s*=\s*([\w.]+)", lines)[:1]}
    changed = sum(_set_to_one(frame, ranks, passed) for frame in frames)
    if (
        not changed
        and "world_size" in given
        and not any(name.isdigit() for name in passed)
        and "WORLD_SIZE" not in lines
    ):
        give_up(f"the script starts {ranks} ranks by itself, and its variable for that number was not found")
    os.environ.update(dict.fromkeys({"WORLD_SIZE", "LOCAL_WORLD_SIZE"} & os.environ.keys(), "1"))
    _with(init, args, kwargs, rank=0, world_size=1)


def _set_to_one(frame: FrameType, ranks: int, passed: set[str]) -> int:
    """The frame's variables that count the ranks, and such fields of what they hold. Returns how many."""
    variables = [frame.f_locals, frame.f_globals]
    held = [value for space in variables for value in space.values() if not inspect.ismodule(value)]
    fields = [
        value if type(value) is dict else inspect.getattr_static(value, "__dict__", None) and vars(value)
        for value in held
    ]
    count = 0
    for space in (*variables, *(each for each in fields if type(each) is dict)):
        for name, value in list(space.items()):
            is_named = isinstance(name, str) and (name in passed or _COUNTS.search(name))
            if is_named and type(value) is int and value == ranks:
                space[name], count = 1, count + 1
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return count
