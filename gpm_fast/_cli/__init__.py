"""The command line has a module for each command. This holds what they share."""

from argparse import ArgumentParser, ArgumentTypeError
from importlib.util import find_spec

import torch

from gpm_fast._backends.registry import BACKEND_NAMES, available_backends


def positive(text: str) -> int:
    """Parse a whole number of 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def parse_device(text: str) -> torch.device:
    """Parse the name of a device that this machine has."""
    try:
        found = torch.device(text)
    except RuntimeError:
        raise ArgumentTypeError(f"{text!r} is not a device, such as cpu or cuda:0") from None
    if not available_backends(found):
        raise ArgumentTypeError(f"torch {torch.__version__} finds no device {text!r} here")
    return found


def add_backend(parser: ArgumentParser) -> None:
    parser.add_argument("--backend", choices=BACKEND_NAMES, help="default: the fastest")


def require(module: str, needed_by: str, extra: str) -> None:
    """Raise a one-line error if an optional package is missing."""
    if find_spec(module) is None:
        raise ValueError(f"{needed_by} needs {module}: install this package's {extra} extra")
