"""Name patterns: a module's or parameter's name, or a glob. Each covers what lies below it."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import TypeVar

T = TypeVar("T")


def lineage(name: str) -> list[str]:
    """Return the name, and those of the modules above it."""
    module, colon, _ = name.partition(":")
    above = accumulate(module.split("."), lambda parent, part: f"{parent}.{part}")
    return [*above, name] if colon else list(above)


def covers(pattern: str, name: str) -> bool:
    return any(own == pattern or fnmatchcase(own, pattern) for own in lineage(name))


def check_patterns(role: str, patterns: Iterable[object], names: list[str], what: str) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{role} has a {type(pattern).__name__}; expected a name or a glob")
        if not any(covers(pattern, name) for name in names):
            raise ValueError(f"{role}: {pattern!r} matches no {what}{near_names(pattern, names)}")


def near_names(wanted: str, names: list[str]) -> str:
    """Return similar names, as the end of a message."""
    known = dict.fromkeys(own for name in names for own in lineage(name) if own)
    near = [name for name in known if name.endswith(f".{wanted}") or wanted.endswith(f".{name}")]
    near = near[:3] or get_close_matches(wanted, known, cutoff=0.3)
    return f"; near names: {', '.join(near)}" if near else ""


def check_setting(
    role: str, setting: object, names: list[str], check: Callable[[object, str], None]
) -> None:
    """Check one value for all layers, or a mapping from pattern to value."""
    if not isinstance(setting, Mapping):
        return check(setting, role)
    check_patterns(role, setting, names, "projected layer")
    for pattern, value in setting.items():
        check(value, f"{role}[{pattern!r}]")


def setting_for(names: Iterable[str], setting: T | Mapping[str, T], default: T) -> T:
    """Return a layer's value: the most literal pattern that covers it decides, then the last."""
    if not isinstance(setting, Mapping):
        return setting
    matching = [p for p in setting if any(covers(p, name) for name in names)]
    if not matching:
        return default
    value: T = setting[max(reversed(matching), key=lambda p: len(p.replace("*", "")))]
    return value
