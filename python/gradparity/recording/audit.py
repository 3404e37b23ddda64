"""What a recording finds amiss beside its tensors. docs/capture-format.md defines the fields."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Audit:
    code: str
    text: str
    cause: str = ""  # without one it is a warning
    step: int = 0
    at: str = ""
    help: str = ""
    keys: Sequence[str] = ()


def audits_header(audits: Iterable[Audit]) -> list[dict[str, Any]]:
    return [{name: value for name, value in asdict(audit).items() if value} for audit in audits]
