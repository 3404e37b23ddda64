"""Notes each file before the job first changes it, so that the launcher can put everything back.

The job runs as it would, and finds what it wrote. An entry is `NAME.json`, with the path and what was there: nothing, a
folder, or a file, which is then kept as `NAME.data`. All ranks share the entries, and the first to make one wins.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .imports import replace, when_imported

# What later runs are meant to find, and what is no file. The job's own folder is never taken for one of these.
_CACHE = re.compile(r"^/(dev|proc|sys)/|/(__pycache__|\.cache|\.triton|\.nv|torchinductor_[^/]*|torch_extensions)(/|$)")
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_DATASETS_CACHE",
    "HF_HUB_CACHE",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)
_WRITES = os.O_WRONLY | os.O_RDWR


class Journal:
    def __init__(self, folder: Path, own: list[Path]) -> None:
        """`own` are the launcher's folders, which need no keeping."""
        self._folder = folder
        self._spared = tuple(
            os.path.join(os.path.realpath(path), "")
            for path in [*map(str, own), *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
        )
        self._home = os.path.join(os.getcwd(), "")
        self._seen: set[str] = set()
        self._busy = threading.local()

    def watch(self) -> None:
        sys.addaudithook(self._audit)
        # These two write from native code.
        when_imported("torch", lambda torch: replace(torch.serialization, "_open_zipfile_writer", self._saving(0)))
        when_imported("safetensors.torch", lambda module: replace(module, "serialize_file", self._saving(1)))

    def _saving(self, place: int) -> Callable[..., Any]:
        def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if isinstance(args[place], (str, os.PathLike)):
                self._audit("open", (args[place], "w", os.O_WRONLY | os.O_TRUNC))
            return original(*args, **kwargs)

        return save

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (
            event not in _EVENTS
            or (event == "open" and not arguments[2] & _WRITES)
            or getattr(self._busy, "now", False)
        ):
            return
        self._busy.now = True
        try:
            _EVENTS[event](self, *arguments)
        finally:
            self._busy.now = False

    def _open(self, path: Any, _: Any, flags: int) -> None:
        if isinstance(path, int):
            return
        target = os.path.realpath(os.fsdecode(path))
        only_appends = flags & os.O_APPEND and not flags & os.O_RDWR  # as to a log, which may have other writers too
        if not os.path.exists(target) or (os.path.isfile(target) and not only_appends):
            self._keep(target, by_copy=True)

    def _make(self, path: Any, _: Any, folder: int | None = None) -> None:
        if not os.path.lexists(target := _resolved(path, folder)):
            self._keep(target)

    def _truncate(self, path: Any, _: int) -> None:
        self._open(path, None, os.O_WRONLY)

    def _symlink(self, _: Any, path: Any, folder: int | None) -> None:
        self._make(path, None, folder)

    def _link(self, old: Any, new: Any, old_folder: int | None, new_folder: int | None) -> None:
        self._keep(_resolved(old, old_folder), by_copy=True)
        self._make(new, None, new_folder)

    def _remove(self, path: Any, folder: int | None = None) -> None:
        self._keep(_resolved(path, folder))

    def _rename(self, old: Any, new: Any, old_folder: int | None, new_folder: int | None) -> None:
        source, target = _resolved(old, old_folder), _resolved(new, new_folder)
        inside = (
            []
            if os.path.islink(source)
            else [os.path.join(top, name) for top, *names in os.walk(source) for name in names[0] + names[1]]
        )
        for path in (source, *inside):
            self._keep(path, by_copy=True)
            self._keep(target + path.removeprefix(source))

    def _keep(self, path: str, by_copy: bool = False) -> None:
        """A hard link keeps a file that is replaced or removed. One that can still be written to needs a copy."""
        cached = _CACHE.search(
            path.removeprefix(self._home[:-1]) if path.startswith(self._home) and len(self._home) > 1 else path
        )
        if path in self._seen or cached or os.path.join(path, "").startswith(self._spared):
            return
        self._seen.add(path)
        entry = self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()
        try:
            entry.touch(exist_ok=False)
        except FileExistsError:
            while entry.exists() and not entry.with_suffix(".json").exists():  # another rank is making it
                time.sleep(0.01)
            return
        was = (
            "nothing"
            if not os.path.lexists(path)
            else "folder"
            if os.path.isdir(path) and not os.path.islink(path)
            else "file"
        )
        try:
            if was == "file":
                _set_aside(path, entry.with_suffix(".data"), by_copy)
            entry.with_suffix(".new").write_text(
                json.dumps({"path": path, "was": was}, ensure_ascii=False), "utf-8", "replace"
            )
            entry.with_suffix(".new").replace(entry.with_suffix(".json"))
        except OSError:
            # The job's own write fails with it, rather than lose the file.
            self._seen.discard(path)
            entry.unlink()
            raise


def _set_aside(path: str, kept: Path, by_copy: bool) -> None:
    with contextlib.suppress(OSError):  # as across file systems
        if not by_copy and os.lstat(path).st_nlink == 1:
            return os.link(path, kept, follow_symlinks=False)
    shutil.copy2(path, kept, follow_symlinks=False)


def _resolved(path: Any, folder: int | None) -> str:
    """Through every link but a last one."""
    base = "" if folder in (None, -1) else os.readlink(f"/proc/self/fd/{folder}")
    parent, name = os.path.split(os.path.abspath(os.path.join(base, os.fsdecode(path))))
    return os.path.join(os.path.realpath(parent), name)


_EVENTS: dict[str, Callable[..., None]] = {
    "open": Journal._open,
    "os.mkdir": Journal._make,
    "os.link": Journal._link,
    "os.symlink": Journal._symlink,
    "os.truncate": Journal._truncate,
    "os.remove": Journal._remove,
    "os.rmdir": Journal._remove,
    "os.rename": Journal._rename,
}
