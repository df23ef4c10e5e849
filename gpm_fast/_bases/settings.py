"""Checks of the settings that every way to a basis shares."""

from numbers import Integral, Real

DEFAULT_THRESHOLD = 0.97
_METHODS = ("auto", "exact")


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


def check_method(method: object) -> None:
    if method in ("randomized", "incremental"):
        raise NotImplementedError(f"this version has no method {method!r}; use 'exact'")
    if method not in _METHODS:
        raise ValueError(f"method is {method!r}; expected one of {', '.join(_METHODS)}")
