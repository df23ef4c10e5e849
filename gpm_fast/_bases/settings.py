"""The settings that every way to a basis shares, and their checks."""

from numbers import Integral, Real
from typing import NamedTuple

from gpm_fast._projection.choice import requested_backend

DEFAULT_THRESHOLD = 0.97
DEFAULT_MEMORY_BUDGET = 4 << 30
METHODS = ("auto", "exact", "randomized", "incremental")


class Settings(NamedTuple):
    threshold: float
    max_rank: int | None
    method: str
    normalize: bool
    backend: str | None
    memory_budget: float

    def checked(self) -> "Settings":
        check_threshold(self.threshold)
        check_max_rank(self.max_rank)
        requested_backend(self.backend)
        if self.method not in METHODS:
            raise ValueError(f"method is {self.method!r}; expected one of {', '.join(METHODS)}")
        if self.normalize not in (True, False):
            raise TypeError(f"normalize is {self.normalize!r}; expected True or False")
        budget: object = self.memory_budget
        if not isinstance(budget, Real) or isinstance(budget, bool):
            raise TypeError(f"memory_budget is {budget!r}; expected a number of bytes")
        if not self.memory_budget >= 0:
            raise ValueError(f"memory_budget is {budget}; expected 0 or more bytes")
        max_rank = None if self.max_rank is None else int(self.max_rank)
        return self._replace(
            threshold=float(self.threshold), max_rank=max_rank, normalize=bool(self.normalize)
        )


def check_threshold(threshold: object, label: str = "threshold") -> None:
    if not isinstance(threshold, Real) or isinstance(threshold, bool):
        raise TypeError(f"{label} is {threshold!r}; expected a number in (0, 1]")
    if not 0 < float(threshold) <= 1:
        raise ValueError(f"{label} is {threshold}; expected a share of the energy in (0, 1]")


def check_max_rank(max_rank: object, label: str = "max_rank") -> None:
    if max_rank is not None:
        check_count(max_rank, label, least=0)


def check_count(count: object, label: str, least: int) -> None:
    if not isinstance(count, Integral) or isinstance(count, bool):
        raise TypeError(f"{label} is {count!r}; expected an integer")
    if int(count) < least:
        raise ValueError(f"{label} is {count}; expected {least} or more")
