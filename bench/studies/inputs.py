"""Options and data files, checked before any work starts."""

import csv
import hashlib
import math
import zlib
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import field
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class InputError(Exception):
    """The user can fix it, so it is shown as one line."""


def option(default: T, help: str, parse: Callable[[str], Any] | None = None) -> T:
    """A field of a study's `Options`, and so a flag. Without `parse` a number must be positive."""
    return field(default=default, metadata={"help": help, "parse": parse})


def positive(kind: type, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not (0 < (value := kind(text)) <= most and math.isfinite(value)):
            limit = f" and at most {most}" if most < math.inf else ""
            raise ArgumentTypeError(f"expected a number above 0{limit}, found {text}")
        return value

    return number


share = positive(float, most=1)


def one_of(names: Collection[str]) -> Callable[[str], str]:
    def name(text: str) -> str:
        if text not in names:
            raise ArgumentTypeError(f"expected one of {', '.join(names)}, found {text}")
        return text

    return name


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong in the block is this file's fault."""
    try:
        yield
    except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise InputError(f"cannot read {path}: {cause}") from error


def digest(paths: Iterable[Path]) -> str:
    """Part of each run's settings, so that runs on other data are not taken for finished."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]
