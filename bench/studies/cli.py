"""Runs one study. Finished runs are kept in --out and skipped; several processes can share them."""

import importlib
import warnings
from argparse import REMAINDER, ArgumentParser
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

import gpm_fast
from studies.inputs import InputError, positive
from studies.store import Store

# Each module has `Options` and `main(data, options, store)`.
COMMANDS = {
    "facts": "studies.facts.study",
    "facts-waves": "studies.facts.waves",
    "mnist": "studies.mnist.study",
    "mnist-long": "studies.mnist.long",
    "attacks": "studies.attacks.study",
    "intents": "studies.intents.study",
    "language": "studies.language.study",
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m studies", description=__doc__)
    parser.add_argument("study", choices=COMMANDS)
    parser.add_argument("options", nargs=REMAINDER, help="see STUDY --help")
    chosen = parser.parse_args(arguments)
    try:
        module = importlib.import_module(COMMANDS[chosen.study])
    except ModuleNotFoundError as error:
        parser.exit(1, f"{error}; install gpm_fast with its extras plot, transformers and peft\n")
    given = vars(_parser(chosen.study, module).parse_args(chosen.options))
    data, out = given.pop("data"), given.pop("out")
    torch.set_num_threads(given.pop("threads"))
    try:
        with warnings.catch_warnings():
            # The studies fill and cap bases and add noise on purpose, and report what that costs.
            warnings.simplefilter("ignore", gpm_fast.CapacityWarning)
            expected = ".*(max_rank stopped|an earlier task may have lost|the noise leaves)"
            warnings.filterwarnings("ignore", expected, gpm_fast.CoverageWarning)
            module.main(data, module.Options(**given), Store(out / chosen.study))
    except InputError as error:
        raise SystemExit(f"{chosen.study}: {error}") from error


def _parser(study: str, module: Any) -> ArgumentParser:
    parser = ArgumentParser(prog=f"python -m studies {study}", description=module.__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder with this study's files")
    add("--out", type=Path, default=Path("build/studies"), help="default: %(default)s")
    add("--threads", type=positive(int), default=1, help="default: %(default)s")
    for field in fields(module.Options):
        is_list = isinstance(field.default, tuple)
        kind = type(field.default[0] if isinstance(field.default, tuple) else field.default)
        add(
            f"--{field.name.replace('_', '-')}",
            type=field.metadata["parse"] or (str if kind is str else positive(kind)),
            nargs="+" if is_list else None,
            default=field.default,
            help=f"{field.metadata['help']}; default: %(default)s",
        )
    return parser
