"""The format's words for dtypes and precision, as harness/core/dtype.cpp and the C++ reader know them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..errors import InputError

STORED_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES_BY_STORED_NAME = {name: dtype for dtype, name in STORED_DTYPES.items()}
PRECISIONS = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
DTYPES = {name: dtype for dtype, name in PRECISIONS.items()}

_FLOATS = PRECISIONS | {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_SPELLINGS = {
    spelling: name
    for dtype, name in _FLOATS.items()
    for spelling in (name, STORED_DTYPES[dtype], str(dtype).removeprefix("torch."))
}
_DTYPE_FIELDS = ("compute", "reduce", "accumulate", "master", "floor")
_FLAGS = ("tf32", "float8")
_PATTERN_FIELDS = ("module", "modules", "pattern")


def check_precision(declared: Mapping[str, Any]) -> dict[str, Any]:
    """A `precision` object, with each dtype under its short name. None counts as left out."""
    if not isinstance(declared, Mapping):
        raise InputError(f"precision must be a dict such as {{'compute': 'bf16'}}, not {declared!r}")
    checked: dict[str, Any] = {}
    for field, value in declared.items():
        if field not in (*_DTYPE_FIELDS, *_FLAGS, "overrides"):
            fields = ", ".join([*_DTYPE_FIELDS, *_FLAGS])
            raise InputError(f"precision: cannot use {field}={value!r}; the fields are {fields} and overrides")
        if value is None:
            continue
        if field == "overrides":
            checked[field] = _check_overrides(value)
        else:
            checked[field] = bool(value) if field in _FLAGS else short_name(field, value)
    return checked


def computes_in_fp32(precision: Mapping[str, Any]) -> bool:
    """Whether a checked `precision` object has any module do so."""
    overrides = precision.get("overrides", ())
    policies = [precision, *(overrides.values() if isinstance(overrides, Mapping) else overrides)]
    return any(policy.get("compute") == "fp32" for policy in policies)


def short_name(field: str, dtype: object) -> str:
    """Of a float type, given as a torch.dtype or in any spelling that the format accepts."""
    name = _SPELLINGS.get(str(dtype).removeprefix("torch."))
    if name is None:
        raise InputError(f"precision: {field} is {dtype!r}; use one of {', '.join(_FLOATS.values())}")
    return name


def _check_overrides(overrides: object) -> dict[str, Any] | list[dict[str, Any]]:
    if isinstance(overrides, Mapping):
        return {
            str(pattern): check_precision(inner if isinstance(inner, Mapping) else {"compute": inner})
            for pattern, inner in overrides.items()
        }
    if isinstance(overrides, (list, tuple)):
        return [override for item in overrides for override in _listed_overrides(item)]
    raise InputError(f"precision: overrides is {overrides!r}; give a dict such as {{'head': 'fp32'}}, or a list")


def _listed_overrides(item: Any) -> Iterator[dict[str, Any]]:
    given = (item.get(field) for field in _PATTERN_FIELDS if isinstance(item, Mapping))
    found = next((value for value in given if value is not None), None)
    patterns = found if isinstance(found, (list, tuple)) else [found]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"precision: the override {item!r} names no module; give it a 'module' pattern")
    policy = check_precision({field: value for field, value in item.items() if field not in _PATTERN_FIELDS})
    return ({"module": pattern, **policy} for pattern in patterns)
