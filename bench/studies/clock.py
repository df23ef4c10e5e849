"""Wall-clock times of things that take turns, so that a machine's moods reach all alike."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median


class Clock:
    def __init__(self) -> None:
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[name].append(time.perf_counter() - start)

    def medians(self) -> dict[str, float]:
        """In seconds, without each name's first round, which warms up."""
        return {name: median(rounds[1:]) for name, rounds in self._seconds.items()}
