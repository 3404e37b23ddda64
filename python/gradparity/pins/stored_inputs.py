"""Keeps the samples and random numbers of a baseline, as JSON and tensors. docs/capture-format.md gives the format.

Reading them runs no code of the file's.
"""

import dataclasses
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..capture.files import file_name
from ..capture.reader import RankFile
from ..capture.writer import StepFile
from ..errors import BadFileError, InputError, brief
from ..recording.context import Cut
from ..routing.choices import Choice
from .draws import Draw
from .generators import Generators
from .loaders import LoaderFacts
from .saved_inputs import Forward, SavedInputs
from .tensor_files import read_step

FOLDER = "pins"  # inside the capture's
_FIELDS = (
    *("data_place", "place", "rank", "batches", "generators", "counts", "loaders", "draws", "forwards"),
    *("batch_norms", "caveats", "pools"),
)
_CLASSES = {kind.__name__: kind for kind in (Forward, Draw, Choice, Cut, Generators, LoaderFacts)}
_LONG = 64  # whole numbers, as in the state of Python's generator


def store_inputs(saved: SavedInputs, capture: Path, header: Mapping[str, Any]) -> None:
    """`header` has the fields that place this rank in its run."""
    for table in (saved.batches, saved.generators):
        for key in [key for key in table if key and not saved.feeds_the_steps(key[0])]:
            del table[key]
    saved.batches = {key: _if_plain(packed) for key, packed in saved.batches.items()}
    (capture / FOLDER).mkdir(exist_ok=True)
    file, keys = StepFile(capture / FOLDER / file_name(0, saved.rank), 0), dict[Any, str]()

    def keep(values: Tensor) -> str:
        plain = values.detach().cpu().contiguous()
        content = (plain.dtype, plain.shape, bytes(plain.reshape(-1).view(torch.uint8).numpy()))
        if content not in keys:
            file.add(keys.setdefault(content, f"argument/{len(keys)}"), plain, {})
        return keys[content]

    file.publish({**header, "step": 0, "inputs": {name: _encoded(getattr(saved, name), keep) for name in _FIELDS}})


def read_stored_inputs(capture: Path) -> list[SavedInputs]:
    """By rank; none if the capture has none."""
    ranks = []
    for file in read_step(capture / FOLDER, 0):
        saved = SavedInputs()
        for name in _FIELDS:
            try:
                value = _decoded(file.header["inputs"][name], file)
                if type(value) is not type(getattr(saved, name)):
                    raise TypeError(f"it is a {type(value).__name__}")
            except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, InputError) as error:
                raise BadFileError(f"{file.path}: inputs.{name}: {brief(error)}; record the baseline again") from None
            setattr(saved, name, value)
        saved.batches = {key: _if_plain(packed) for key, packed in saved.batches.items()}
        ranks.append(saved)
    return ranks


def _if_plain(packed: bytes | None) -> bytes | None:
    """None for samples of other types than PyTorch loads without running code."""
    try:
        torch.load(io.BytesIO(packed or b""), weights_only=True)
    except Exception:
        return None
    return packed


def _encoded(value: Any, keep: Any) -> Any:
    """All but strings, whole numbers, booleans, lists and None become an object with one key, which is their kind."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, list):
        return [_encoded(item, keep) for item in value]
    if isinstance(value, Tensor):
        return {"tensor": keep(value)}
    if isinstance(value, bytes):
        return {"bytes": keep(torch.frombuffer(bytearray(value), dtype=torch.uint8))}
    if isinstance(value, (float, torch.dtype)):
        return {"float" if isinstance(value, float) else "dtype": str(value).removeprefix("torch.")}
    if isinstance(value, dict):
        return {"dict": [_encoded(list(item), keep) for item in value.items()]}
    if dataclasses.is_dataclass(value):
        return {type(value).__name__: {name: _encoded(each, keep) for name, each in vars(value).items()}}
    items = value.tolist() if hasattr(value, "tolist") else list(value)  # NumPy takes its state back as a tuple
    if len(items) > _LONG and all(type(item) is int for item in items):
        return {"numbers": keep(torch.tensor(items, device="cpu"))}
    return {"tuple": _encoded(items, keep)}


def _decoded(value: Any, file: RankFile) -> Any:
    if not isinstance(value, dict):
        return [_decoded(item, file) for item in value] if isinstance(value, list) else value
    [(kind, content)] = value.items()
    if kind in ("tensor", "bytes", "numbers"):
        values = file.load(file.entries[content][0])
        return values if kind == "tensor" else bytes(values.numpy()) if kind == "bytes" else tuple(values.tolist())
    if kind in ("float", "dtype"):
        return float(content) if kind == "float" else vars(torch)[content]
    if kind in ("dict", "tuple"):
        return (dict if kind == "dict" else tuple)(_decoded(content, file))
    return _CLASSES[kind](**{name: _decoded(each, file) for name, each in content.items()})
