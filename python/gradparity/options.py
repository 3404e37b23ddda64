"""The settings of a recording."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .errors import InputError
from .files import KINDS
from .parameters import Placement


class Patterns:
    """* stands for any run of characters and ? for one, as in the judge's patterns."""

    def __init__(self, option: str, patterns: str | Iterable[str]) -> None:
        texts = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"{option} must be a pattern or a list of patterns, not {patterns!r}")
        self.option = option
        self._compiled = {
            text: re.compile(re.escape(text).replace(r"\*", ".*").replace(r"\?", "."), re.DOTALL) for text in texts
        }

    def __bool__(self) -> bool:
        return bool(self._compiled)

    def match(self, text: str) -> bool:
        return any(pattern.fullmatch(text) for pattern in self._compiled.values())

    def of_keys(self) -> "Patterns":
        """Refuses a pattern that no key could match: a slip in `exclude` would publish what was to stay private."""
        for text in self._compiled:
            kind = Patterns(self.option, text.partition("/")[0])
            if "*" not in text.partition("/")[0] and not any(map(kind.match, KINDS)):
                raise InputError(f"{self.option}: {text!r} can match no key; keys begin with {', '.join(KINDS)}")
        return self

    def unmatched(self, texts: Iterable[str]) -> list[str]:
        texts = list(texts)
        return [source for source, pattern in self._compiled.items() if not any(map(pattern.fullmatch, texts))]


@dataclass(frozen=True)
class Options:
    include: Patterns
    exclude: Patterns
    activations: Patterns
    placement: Placement | None
    precision: Mapping[str, Any]
    data_reduction: str | None
    row_dim: int

    def wants(self, key: str) -> bool:
        return self.include.match(key) and not self.exclude.match(key)
