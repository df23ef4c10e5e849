"""NSL-KDD's connections, pooled, split and encoded."""

import csv
import gzip
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from studies.inputs import InputError, digest, option, reading

FILES = ("train_20_percent.csv.gz", "test.csv.gz")
COLUMNS, NORMAL = 43, "normal"
LEAST_SCALE = 0.3  # Some features hardly vary in normal traffic, and would be huge in an attack.


@dataclass(frozen=True)
class Sizes:
    waves: int = option(8, "kinds of attack; the commonest are taken")
    examples: int = option(300, "attacks in a wave")
    normal: int = option(1800, "normal connections in a wave; none comes twice")
    validation: int = option(150, "validation rows of each attack")
    test: int = option(250, "test rows of each attack")
    odds: int = option(20, "held-out normal rows for each held-out row of one attack")


class Connection(NamedTuple):
    categories: tuple[str, ...]
    numbers: tuple[float, ...]


class Traffic(NamedTuple):
    splits: dict[str, dict[str, Tensor]]  # train, validation and test, each by label
    attacks: list[str]
    digest: str


def load(folder: Path, sizes: Sizes) -> Traffic:
    """Returns the same attacks and held-out rows for every seed."""
    paths = [folder / name for name in FILES]
    by_label = pool(paths)
    attacks = sorted(by_label.keys() - {NORMAL}, key=lambda name: (-len(by_label[name]), name))
    if len(attacks) < sizes.waves:
        raise InputError(f"{folder} has {len(attacks)} kinds of attack; {sizes.waves} are needed")
    attacks, shuffler = attacks[: sizes.waves], random.Random(0)
    splits: dict[str, dict[str, list[Connection]]] = {"train": {}, "validation": {}, "test": {}}
    for label in (NORMAL, *attacks):
        rows, is_normal = by_label.get(label, []), label == NORMAL
        taught, odds = (
            (sizes.waves * sizes.normal, sizes.odds) if is_normal else (sizes.examples, 1)
        )
        tested, held_out = odds * sizes.test, odds * (sizes.test + sizes.validation)
        if len(rows) < (needed := held_out + taught):
            raise InputError(
                f"{folder} has {len(rows):,} distinct rows of {label}; {needed:,} are needed"
            )
        shuffler.shuffle(rows)
        splits["test"][label], splits["validation"][label] = rows[:tested], rows[tested:held_out]
        splits["train"][label] = rows[held_out:]
    encode = Encoder(splits["train"][NORMAL])
    encoded = {
        name: {label: encode(rows) for label, rows in split.items()}
        for name, split in splits.items()
    }
    return Traffic(encoded, attacks, digest(paths))


def pool(paths: Iterable[Path]) -> dict[str, list[Connection]]:
    """Returns each distinct connection once. One that has two labels is left out.

    The numbers alone tell connections apart, since the encoder merges rare categories.
    """
    twins: dict[tuple[float, ...], dict[str, Connection]] = defaultdict(dict)
    for path in paths:
        with reading(path):
            for connection, label in _rows(path):
                twins[connection.numbers].setdefault(label, connection)
    by_label = defaultdict(list)
    for (label, connection), *others in map(dict.items, twins.values()):
        if not others:
            by_label[label].append(connection)
    return dict(by_label)


class Encoder:
    """An encoder learns from normal traffic alone, since the attacks have yet to happen."""

    def __init__(self, normal: Sequence[Connection]) -> None:
        columns = zip(*(row.categories for row in normal), strict=True)
        self._codes = [{name: i for i, name in enumerate(sorted(set(c)))} for c in columns]
        features = self._features(normal)
        self._mean, self._scale = (
            features.mean(0),
            features.std(0, correction=0).clamp(min=LEAST_SCALE),
        )

    def __call__(self, rows: Sequence[Connection]) -> Tensor:
        return (self._features(rows) - self._mean) / self._scale

    def _features(self, rows: Sequence[Connection]) -> Tensor:
        parts = [torch.tensor([row.numbers for row in rows]).log1p()]
        for column, codes in enumerate(self._codes):
            # The last code is for all values that normal traffic never had.
            found = torch.tensor([codes.get(row.categories[column], len(codes)) for row in rows])
            parts.append(torch.eye(len(codes) + 1)[found])
        return torch.cat(parts, 1)


def _rows(path: Path) -> Iterator[tuple[Connection, str]]:
    with gzip.open(path, "rt", encoding="utf-8-sig", newline="") as file:
        if not (rows := [(number, row) for number, row in enumerate(csv.reader(file), 1) if row]):
            raise ValueError("it has no rows")
    for number, row in rows:
        if len(row) != COLUMNS:
            raise ValueError(f"row {number} has {len(row)} columns, and NSL-KDD has {COLUMNS}")
        # The last column says how many classifiers got the row right, which hints at its label.
        *features, label, _ = row
        try:
            numbers = tuple(map(float, features[:1] + features[4:]))
        except ValueError as error:
            raise ValueError(f"row {number}: {error}") from error
        if not all(0 <= value < math.inf for value in numbers):
            raise ValueError(f"row {number} has a number that is negative or not finite")
        yield Connection(tuple(features[1:4]), numbers), label
