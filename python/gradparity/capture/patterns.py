"""Patterns over keys and module names."""

import re
from collections.abc import Iterable
from fnmatch import translate

from ..errors import InputError
from .files import KINDS


class Patterns:
    """* stands for any run of characters and ? for one, as in the judge's patterns."""

    def __init__(self, option: str, patterns: str | Iterable[str]) -> None:
        texts = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"{option} must be a pattern or a list of patterns, not {patterns!r}")
        self.option, self._patterns = option, list(dict.fromkeys(texts))
        self._any = re.compile("|".join(map(_expression, self._patterns)) or "(?!)")

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, text: str) -> bool:
        return self._any.match(text) is not None

    def of_keys(self) -> "Patterns":
        """Refuses a pattern that no key could match: a slip in `exclude` would publish what was to stay private."""
        for pattern in self._patterns:
            head = pattern.partition("/")[0]
            if "*" not in head and not any(_matches(kind, head) for kind in KINDS):
                raise InputError(f"{self.option}: {pattern!r} can match no key; keys begin with {', '.join(KINDS)}")
        return self

    def unmatched(self, texts: Iterable[str]) -> list[str]:
        texts = list(texts)
        return [pattern for pattern in self._patterns if not any(_matches(text, pattern) for text in texts)]


def _matches(text: str, pattern: str) -> bool:
    return re.match(_expression(pattern), text) is not None


def _expression(pattern: str) -> str:
    return translate(pattern.replace("[", "[[]"))  # a bracket stands for itself
