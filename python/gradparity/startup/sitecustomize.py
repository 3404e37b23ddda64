"""Starts gradparity in each Python process of a command that `gradparity check`, `record` or `watch` runs.

The launcher puts this folder on the path. The job's Python need not have the package installed, and may have a
`sitecustomize` of its own, which this one hides and therefore runs.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PART = "launching" if os.environ.get("GRADPARITY_JOB") else "watching" if os.environ.get("GRADPARITY_WATCH") else ""


def _run(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


# A system's older Python may run some tool of the job.
if _PART and sys.version_info >= (3, 10):
    _run(
        importlib.machinery.PathFinder.find_spec(
            "gradparity", [os.path.dirname(os.path.dirname(os.path.realpath(_HERE)))]
        )
    )
    importlib.import_module(f"gradparity.{_PART}.boot").start()
_run(importlib.machinery.PathFinder.find_spec(__name__, [path for path in sys.path if os.path.abspath(path) != _HERE]))
