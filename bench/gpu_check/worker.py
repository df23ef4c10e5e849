"""The process of a task that checks or measures. It writes each row as it comes."""

import json
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import torch

from gpm_fast import GPMWarning
from gpu_check import benchmarks, check, check_step, llama_block, sweep, train
from gpu_check.rows import GPU, Setting
from gpu_check.summary import Row
from gpu_check.workspace import NO_GPU

ROWS: dict[str, Callable[[Setting], Iterator[Row]]] = {
    "check": check.check,
    "check-step": check_step.check_step,
    "train": train.train,
    "headline": benchmarks.headline,
    "whole-step": benchmarks.whole_steps,
    "recording": llama_block.recording,
    "step": llama_block.step,
    "sweep": lambda setting: sweep.sweep(GPU, str(setting.backend), setting.tiny),
    "bench": benchmarks.whole_models,
    "kernels": benchmarks.whole_models,
    "bases": benchmarks.basis_updates,
}


def write_rows(part: str, setting: Setting, path: Path) -> bool:
    """Return whether all rows are sound. A kernel that the default gives up on fails one too."""
    torch.manual_seed(0)
    is_sound, label = True, {"backend": setting.backend or "default"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GPMWarning)
        for row in ROWS[part](setting):
            given_up = [str(w.message) for w in caught if w.category is GPMWarning]
            for warning in caught:
                print(f"{warning.category.__name__}: {warning.message}", file=sys.stderr)
            caught.clear()
            for one in (row, *({"name": row["name"], "error": text} for text in given_up)):
                is_sound &= "error" not in one
                with path.open("a", encoding="utf-8") as file:
                    print(json.dumps(label | one), file=file)
    return is_sound


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=ROWS)
    parser.add_argument("rows", type=Path)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        if arguments.rehearse:
            stack.enter_context(import_module("support.simulated_gpu").simulated_gpu())
        if not torch.cuda.is_available():
            print(f"torch {torch.__version__} finds no GPU here", file=sys.stderr)
            return NO_GPU
        names = [None if name == "default" else name for name in arguments.backends]
        settings = [Setting(name, arguments.rehearse) for name in names]
        return int(not all([write_rows(arguments.part, one, arguments.rows) for one in settings]))


if __name__ == "__main__":
    sys.exit(main())
