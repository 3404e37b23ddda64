"""Keeps experiment trackers from hearing of the job. Those that only write files write to its private view."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..patching import Patches, when_imported

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
}


def silence(scratch: Path) -> None:
    local = (scratch / "mlflow").as_uri()
    os.environ.update(_SWITCHES, MLFLOW_TRACKING_URI=local)
    os.environ.pop("MLFLOW_RUN_ID", None)

    def with_mode(mode: str) -> Callable[[Any], None]:
        """An argument overrides the environment."""
        return _wrapping("init", lambda init, *args, **kwargs: init(*args, **kwargs | {"mode": mode}))

    when_imported("wandb", with_mode("disabled"))
    when_imported("swanlab", with_mode("disabled"))
    when_imported("mlflow", _wrapping("set_tracking_uri", lambda choose, *_, **__: choose(local)))


def _wrapping(name: str, around: Callable[..., Any]) -> Callable[[Any], None]:
    # A folder of old runs may be imported under the same name, as an empty package.
    return lambda module: Patches().wrap(module, name, around, traceable=True) if hasattr(module, name) else None
