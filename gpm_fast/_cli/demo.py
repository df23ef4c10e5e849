"""Train small networks on waves of digits, plainly and with GPM."""

import copy
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, interpolate, scaled_dot_product_attention

from gpm_fast import GPM, AdamW, CoverageWarning, GPMWarning, Projector, RowAdamW
from gpm_fast._backends.select import Chooser
from gpm_fast._cli import add_backend, positive, require
from gpm_fast._cli.bench.steps import for_each, kernels_in, mm_addmm
from gpm_fast._timing import race
from gpm_fast._utils import format_table

_WAVES = 4
_THRESHOLD = 0.99  # The recommended max_rank is this whole model's width, so a threshold serves.
_CPU = torch.device("cpu")
_HEADS, _PATCHES = 4, 4
# The second part has more waves than its memory has room for.
_MANY_WAVES, _GROUP = 20, 5
_SIDE, _HIDDEN, _MAX_RANK = 16, 128, 64


class Wave(NamedTuple):
    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor


def load_waves(count: int, side: int = 8) -> list[Wave]:
    """Return waves of side × side images, each after the first with its pixels in a new order.

    The images are scikit-learn's 1,797 scans of handwritten digits (E. Alpaydin, UCI repository).
    A quarter of them is kept for testing.
    """
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    images = interpolate(images.view(-1, 1, 8, 8), side, mode="bilinear").flatten(1)
    test = torch.arange(len(labels)) % 4 == 0
    versions = [images, *(images[:, torch.randperm(side**2)] for _ in range(count - 1))]
    return [Wave(own[~test], labels[~test], own[test], labels[test]) for own in versions]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, _HEADS, -1))
        attended = scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.down(gelu(self.up(self.mlp_norm(x))))
        return result


class DigitTransformer(nn.Module):
    """A transformer over the four quarters of an 8 × 8 image, with one head for all waves."""

    def __init__(self, width: int = 128, depth: int = 2) -> None:
        super().__init__()
        self.embed = nn.Linear(64 // _PATCHES, width)
        self.position = nn.Parameter(0.5 * torch.randn(_PATCHES, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(_PATCHES * width, 10)

    def forward(self, images: Tensor) -> Tensor:
        patches = images.view(-1, 2, 4, 2, 4).transpose(2, 3).reshape(-1, _PATCHES, 16)
        tokens = self.norm(self.blocks(self.embed(patches) + self.position))
        logits: Tensor = self.head(tokens.flatten(1))
        return logits


def learn(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    waves: Sequence[Wave],
    epochs: int,
    gpm: GPM | None,
    batch_size: int = 32,
) -> Iterator[list[float]]:
    """Train on each wave in turn, and then yield the test accuracy on every wave so far."""
    if gpm:
        gpm.attach(optimizer)
    for count, wave in enumerate(waves, 1):
        for _ in range(epochs):
            for batch in torch.randperm(len(wave.train_labels)).split(batch_size):
                optimizer.zero_grad()
                cross_entropy(model(wave.train_images[batch]), wave.train_labels[batch]).backward()
                optimizer.step()
        if gpm:
            with gpm.record():
                model(wave.train_images)
        yield [_accuracy(model, earlier) for earlier in waves[:count]]


@torch.no_grad()
def _accuracy(model: nn.Module, wave: Wave) -> float:
    return float((model(wave.test_images).argmax(dim=1) == wave.test_labels).float().mean())


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--epochs", type=positive, default=8, help="for each of four waves")
    parser.add_argument("--seed", type=int, default=0)
    add_backend(parser)


def run(arguments: Namespace) -> None:
    require("sklearn", "the demo", extra="demo")
    Chooser(arguments.backend, _CPU)  # A backend that cannot run should fail before the training.
    torch.manual_seed(arguments.seed)
    waves, model = load_waves(_WAVES), DigitTransformer()
    print(f"A transformer learns {_WAVES} waves of digits, each with its pixels in another order.")
    print("It never sees an old wave again. The tables give its accuracy on the test images.")

    start, epochs, adamw = model, arguments.epochs, partial(AdamW, lr=1e-3, fused=True)
    print("\nPlain AdamW", flush=True)
    model = copy.deepcopy(start)
    plain = _show_learning(learn(model, adamw(model.parameters()), waves, epochs, None))
    protected = []
    for title, by_rows in ("AdamW", False), ("RowAdamW", True):
        print(f"\n{title} with GPM", flush=True)
        gpm = GPM(model := copy.deepcopy(start), threshold=_THRESHOLD, backend=arguments.backend)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", GPMWarning)
            weights = model.parameters()
            optimizer = RowAdamW(weights, gpm, lr=1e-3) if by_rows else adamw(weights)
            protected.append(f"{_show_learning(learn(model, optimizer, waves, epochs, gpm)):.1%}")
    with_gpm = " and ".join(protected)
    print(f"\nThe earlier waves end at {plain:.1%} plainly, and at {with_gpm} with GPM.")
    print(f"Its threshold is {_THRESHOLD}. {gpm.describe().splitlines()[0]}\n")

    layers = gpm.report().layers
    rows = [[layer.name, layer.d, layer.k, f"{layer.k / layer.d:.0%}"] for layer in layers]
    print(format_table(["layer", "d", "k", "capacity used"], rows))
    for note in dict.fromkeys(f"{w.category.__name__}: {w.message}" for w in caught):
        print(note)
    _show_speed(model, gpm, arguments.backend)
    _show_many_waves(ceil(arguments.epochs / 4), arguments.backend)


def _show_learning(accuracies: Iterator[list[float]]) -> float:
    """Print the accuracies after each wave, and return the final mean on the earlier waves."""
    matrix = list(accuracies)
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


def _show_many_waves(epochs: int, backend: str | None) -> None:
    """Print what is left of each wave without a memory, with a full one and when rebalancing."""
    print(
        f"\nNow a two-layer network learns {_MANY_WAVES} waves, in a memory of "
        f"max_rank={_MAX_RANK}.\nThe table gives its accuracy after the last wave.\n",
        flush=True,
    )
    waves, rows = load_waves(_MANY_WAVES, _SIDE), []
    start = nn.Sequential(nn.Linear(_SIDE**2, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 10))
    groups = range(0, _MANY_WAVES, _GROUP)
    for title, rebalance in ("plain AdamW", None), ("GPM", False), ("GPM, rebalance=True", True):
        model, gpm = copy.deepcopy(start), None
        if rebalance is not None:
            gpm = GPM(model, 0.99, _MAX_RANK, backend=backend, rebalance=rebalance)
        optimizer = AdamW(model.parameters(), lr=1e-2, fused=True)
        with warnings.catch_warnings():
            # The memory is too small on purpose, and the table shows what that costs.
            warnings.simplefilter("ignore", CoverageWarning)
            *_, final = learn(model, optimizer, waves, epochs, gpm, batch_size=64)
        means = [*(fmean(final[first : first + _GROUP]) for first in groups), fmean(final)]
        rank = max(basis.shape[1] for basis in gpm.bases.values()) if gpm else "-"
        rows.append([title, rank, *(f"{mean:.0%}" for mean in means)])
    spans = (f"waves {first + 1}-{first + _GROUP}" for first in groups)
    print(format_table(["", "k", *spans, "all"], rows))
    print("A full memory protects no more waves. A rebalanced one shares its room among them all.")
