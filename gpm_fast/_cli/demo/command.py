"""Train small networks on waves of digits, plainly and with GPM."""

import copy
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from math import ceil

import torch
from torch import nn

from gpm_fast import GPM, AdamW, GPMWarning, Projector
from gpm_fast._backends.select import Chooser
from gpm_fast._cli import arguments as shared
from gpm_fast._cli.bench.contenders import for_each, mm_addmm
from gpm_fast._cli.bench.measure import kernels_in
from gpm_fast._cli.demo.digits import Wave, load_waves
from gpm_fast._cli.demo.many_waves import show_many_waves
from gpm_fast._cli.demo.model import DigitTransformer
from gpm_fast._cli.demo.waves import learn
from gpm_fast._table import format_table
from gpm_fast._timing import race

_WAVES = 4
_THRESHOLD = 0.99  # The recommended max_rank is this whole model's width, so a threshold serves.
_CPU = torch.device("cpu")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--epochs", type=shared.positive, default=8, help="for each of four waves")
    parser.add_argument("--seed", type=int, default=0)
    shared.add_backend(parser)


def run(arguments: Namespace) -> None:
    if find_spec("sklearn") is None:
        raise ValueError("the demo needs scikit-learn: install it, or this package's demo extra")
    Chooser(arguments.backend, _CPU)  # a backend that cannot run says so before the training
    torch.manual_seed(arguments.seed)
    waves, model = load_waves(_WAVES), DigitTransformer()
    print(f"A transformer learns {_WAVES} waves of digits, each with its pixels in another order.")
    print("It never sees an old wave again. The tables give its accuracy on the test images.")

    print("\nPlain AdamW", flush=True)
    plain = _show_learning(copy.deepcopy(model), waves, arguments.epochs, None)
    print(f"\nAdamW with GPM at threshold {_THRESHOLD}", flush=True)
    gpm = GPM(model, threshold=_THRESHOLD, backend=arguments.backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GPMWarning)
        protected = _show_learning(model, waves, arguments.epochs, gpm)
    print(f"\nThe earlier waves end at {plain:.1%} plainly, and at {protected:.1%} with GPM.\n")

    layers = gpm.report().layers
    rows = [[layer.name, layer.d, layer.k, f"{layer.k / layer.d:.0%}"] for layer in layers]
    print(format_table(["layer", "d", "k", "capacity used"], rows))
    for note in dict.fromkeys(f"{w.category.__name__}: {w.message}" for w in caught):
        print(note)
    _show_speed(model, gpm, arguments.backend)
    show_many_waves(ceil(arguments.epochs / 4), arguments.backend)


def _show_learning(model: nn.Module, waves: Sequence[Wave], epochs: int, gpm: GPM | None) -> float:
    """Print the accuracies after each wave, and return the final mean on the earlier waves."""
    optimizer = AdamW(model.parameters(), lr=1e-3, fused=True)
    matrix = list(learn(model, optimizer, waves, epochs, gpm))
    rows = [
        [f"after wave {len(row)}", *(f"{a:.1%}" for a in row), *[""] * (_WAVES - len(row))]
        for row in matrix
    ]
    print(format_table(["", *(f"wave {n + 1}" for n in range(_WAVES))], rows))
    return sum(matrix[-1][:-1]) / (_WAVES - 1)


def _show_speed(model: nn.Module, gpm: GPM, backend: str | None) -> None:
    bases = gpm.bases
    grads = [torch.randn_like(model.get_parameter(f"{name}.weight")) for name in bases]
    layers = [(g, basis, None) for g, basis in zip(grads, bases.values(), strict=True)]
    projector = Projector(bases.values(), backend=backend)
    steps = {
        "ours": lambda: projector.project_(grads),
        "torch": for_each(mm_addmm, layers),
    }
    ours, theirs = race(steps, _CPU, rounds=200, budget=2).values()
    print(f"\nBackend: {', '.join(kernels_in(gpm.describe()))}")
    print(
        f"Projecting these layers takes {ours * 1e3:.2f} ms, and PyTorch's mm + addmm_ "
        f"{theirs * 1e3:.2f} ms: {theirs / ours:.2f}× its speed."
    )
