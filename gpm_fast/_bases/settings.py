"""The settings of a basis, and their checks."""

import math
from numbers import Integral, Real
from typing import NamedTuple

from gpm_fast._backends.select import requested_backend

DEFAULT_THRESHOLD = 0.97
DEFAULT_MEMORY_BUDGET = 4 << 30
METHODS = ("auto", "exact", "randomized", "incremental")
WIDEST_WEIGHT = 1e9  # Beyond this ratio, the lighter side is lost in the other's rounding.


class Settings(NamedTuple):
    """How one layer's basis is grown."""

    threshold: float
    max_rank: int | None
    method: str
    normalize: bool
    backend: str | None
    memory_budget: float
    weight: float = 1.0  # This task counts so many times as much as all earlier ones together.
    rebalance: bool = False

    def checked(self) -> "Settings":
        check_threshold(self.threshold)
        check_max_rank(self.max_rank)
        requested_backend(self.backend)
        if self.method not in METHODS:
            raise ValueError(f"method is {self.method!r}; expected one of {', '.join(METHODS)}")
        for name, flag in (("normalize", self.normalize), ("rebalance", self.rebalance)):
            if flag not in (True, False):
                raise TypeError(f"{name} is {flag!r}; expected True or False")
        check_weight(self.weight)
        budget: object = self.memory_budget
        if not isinstance(budget, Real) or isinstance(budget, bool):
            raise TypeError(f"memory_budget is {budget!r}; expected a number of bytes")
        if not self.memory_budget >= 0:
            raise ValueError(f"memory_budget is {budget}; expected 0 or more bytes")
        max_rank = None if self.max_rank is None else int(self.max_rank)
        return self._replace(
            threshold=float(self.threshold),
            max_rank=max_rank,
            normalize=bool(self.normalize),
            weight=float(self.weight),
        )


def check_threshold(threshold: object, label: str = "threshold") -> None:
    if not isinstance(threshold, Real) or isinstance(threshold, bool):
        raise TypeError(f"{label} is {threshold!r}; expected a number in (0, 1]")
    if not 0 < float(threshold) <= 1:
        raise ValueError(f"{label} is {threshold}; expected a share of the energy in (0, 1]")


def check_weight(weight: object) -> None:
    if not isinstance(weight, Real) or isinstance(weight, bool):
        raise TypeError(f"weight is {weight!r}; expected a positive number")
    if not 0 < float(weight) < math.inf:
        raise ValueError(f"weight is {weight}; expected a finite number above 0")


def check_max_rank(max_rank: object, label: str = "max_rank") -> None:
    if max_rank is not None:
        check_count(max_rank, label, least=0)


def check_count(count: object, label: str, least: int) -> None:
    if not isinstance(count, Integral) or isinstance(count, bool):
        raise TypeError(f"{label} is {count!r}; expected an integer")
    if int(count) < least:
        raise ValueError(f"{label} is {count}; expected {least} or more")
