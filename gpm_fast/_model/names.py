"""Modules' names, and the patterns that match them.

A name leaves out wrappers, so that a memory outlives those. A pattern is a name or a glob, and
covers all that lies below it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import TypeVar

from torch import nn

from gpm_fast._distributed import deepspeed
from gpm_fast._model import peft
from gpm_fast._torch_compat import children

_WRAPPED_CHILD = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    **deepspeed.WRAPPED_CHILD,
    **peft.WRAPPED_CHILD,
}
T = TypeVar("T")


def named_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each module with its name. One that is used in two places comes twice."""
    yield path, module
    if (copies := peft.saved_copies(module)) is not None:
        for name, child in copies:
            yield from named_modules(child, joined(path, name))
        return
    wrapped = _wrapped_child(type(module))
    # PEFT nests a wrapper for each adapted parameter of a module, so their adapters need its name.
    own = joined(path, vars(module).get("parameter_name", "")) if wrapped else path
    for name, inner in children(module):
        if name == "original_module" and wrapped:
            continue  # PEFT's wrapper has it inside the wrapped child too.
        yield from named_modules(inner, path if name == wrapped else joined(own, name))


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the outermost module whose forward has the model's own arguments."""
    wrapped = _wrapped_child(type(model))
    is_outermost = wrapped is None or peft.is_model(model)
    return model if is_outermost else unwrapped(model.get_submodule(wrapped or ""))


def innermost(model: nn.Module) -> nn.Module:
    """Return the model within all its wrappers, PEFT's too."""
    wrapped = _wrapped_child(type(model))
    return model if wrapped is None else innermost(model.get_submodule(wrapped))


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _wrapped_child(kind: type) -> str | None:
    return next(
        (_WRAPPED_CHILD[k.__name__] for k in kind.__mro__ if k.__name__ in _WRAPPED_CHILD), None
    )


def lineage(name: str) -> list[str]:
    """Return the name, and those of the modules and the stack above it."""
    module, *parts = name.split(":")
    *above, _ = accumulate(module.split("."), lambda parent, part: f"{parent}.{part}")
    return [*above, *accumulate([module, *parts], lambda parent, part: f"{parent}:{part}")]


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
