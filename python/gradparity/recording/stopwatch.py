"""Adds up the time that is spent in blocks, which may nest."""

import time


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = self._start = 0.0
        self._depth = 0

    def __enter__(self) -> None:
        self._start = self._start if self._depth else time.perf_counter()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self.seconds += 0 if self._depth else time.perf_counter() - self._start
