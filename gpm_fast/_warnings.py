"""The package's warnings."""

import inspect
import warnings
from collections.abc import Sequence

_NOT_THE_CALLER = ("gpm_fast", "torch", "contextlib")


class GPMWarning(UserWarning):
    """The base of every warning from this package."""


class CapacityWarning(GPMWarning):
    """A layer has almost no free directions left to learn in."""


class CoverageWarning(GPMWarning):
    """The memory protects less, or holds more still, than was asked for."""


class DriftWarning(GPMWarning):
    """Something changes, or has changed, what the memory protects."""


class PrivacyWarning(GPMWarning):
    """A basis spans nearly each distinct sample, or a memory is about to be uploaded."""


def warn(category: type[GPMWarning], message: str) -> None:
    """Give a warning that points at the caller's own line, however deep in hooks it arises."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_CALLER:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def some(names: Sequence[str]) -> str:
    """Return the first few names, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
