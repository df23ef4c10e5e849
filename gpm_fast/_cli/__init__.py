"""The command line has a module for each command. These are the options that they share."""

from argparse import ArgumentParser, ArgumentTypeError

import torch

from gpm_fast._backends.registry import BACKEND_NAMES, available_backends


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def parse_device(text: str) -> torch.device:
    try:
        found = torch.device(text)
    except RuntimeError:
        raise ArgumentTypeError(f"{text!r} is not a device, such as cpu or cuda:0") from None
    if not available_backends(found):
        raise ArgumentTypeError(f"torch {torch.__version__} finds no device {text!r} here")
    return found


def add_backend(parser: ArgumentParser) -> None:
    parser.add_argument("--backend", choices=BACKEND_NAMES, help="default: the fastest")
