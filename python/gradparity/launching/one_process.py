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
_NOT_THE_SCRIPT = ("gradparity.", "torch.", "multiprocessing.", "lightning.", "lightning_fabric.", "pytorch_lightning.")
_LONGEST_CALL = 8  # lines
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
    if config.max_nodes > 1:  # the others' meeting place is gone, and this node need not have been the first
        config.rdzv_backend, config.rdzv_endpoint, config.rdzv_configs = "c10d", "localhost:0", {}
        config.local_addr = "127.0.0.1"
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
    given = inspect.signature(connect).bind(*args, **kwargs).arguments
    for argument in ("devices", "num_nodes"):
        if type(count := given.get(argument)) is int and count > 1:
            _forget_count(count, argument)
    _with(connect, args, kwargs, devices=1, num_nodes=1)


def _group_of_one(give_up: Callable[[str], None], init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """For a script that starts its ranks itself, in any way."""
    given = inspect.signature(init).bind(*args, **kwargs).arguments
    rank, ranks = (
        given[name] if given.get(name, -1) >= 0 else int(os.environ.get(name.upper(), 0))
        for name in ("rank", "world_size")
    )
    if ranks <= 1:
        return init(*args, **kwargs)
    while rank > 0:
        time.sleep(3600)  # until the launcher ends it; its parent may be waiting for it
    if not _forget_count(ranks, "world_size") and os.environ.get("WORLD_SIZE") != str(ranks):
        give_up(f"the script starts {ranks} ranks by itself, and its variable for that number was not found")
    os.environ.update(dict.fromkeys({"WORLD_SIZE", "LOCAL_WORLD_SIZE"} & os.environ.keys(), "1"))
    _with(init, args, kwargs, rank=0, world_size=1)


def _forget_count(count: int, argument: str) -> bool:
    """The script would go on to compute with the count that it passes, so its variables for that are set to 1.

    Returns whether there was one, or the count is written out in the call.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    frames = [frame for frame in frames if not frame.f_globals.get("__name__", "").startswith(_NOT_THE_SCRIPT)]
    path, line = frames[0].f_code.co_filename, frames[0].f_lineno
    call = "".join(linecache.getline(path, line + more) for more in range(_LONGEST_CALL))
    passed = [name.rpartition(".")[2] for name in re.findall(rf"\b{argument}\s*=\s*([\w.]+)", call)[:1]]
    return sum(_set_to_one(frame, count, {argument, *passed}) for frame in frames) > 0 or passed == [str(count)]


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
