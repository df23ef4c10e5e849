"""MNIST's four idx files, normalised and split as in the paper."""

import gzip
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from studies.inputs import InputError, digest, reading

MEAN, DEVIATION, CLASSES = 0.1307, 0.3081, 10
FILES = [
    f"{part}-{kind}-ubyte.gz"
    for part in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


class Split(NamedTuple):
    images: Tensor
    labels: Tensor

    def rows(self, index: Tensor | slice) -> "Split":
        return Split(self.images[index], self.labels[index])

    def permuted(self, pixels: Tensor) -> "Split":
        return Split(self.images.index_select(1, pixels), self.labels)


class Digits(NamedTuple):
    splits: dict[str, Split]  # train, validation and test
    digest: str


def load(folder: Path) -> Digits:
    paths = [folder / name for name in FILES]
    known, test = _split(*paths[:2]), _split(*paths[2:])
    if known.images.shape[1] != test.images.shape[1]:
        raise InputError(f"the training and test images in {folder} differ in size")
    if not (tenth := len(known.labels) // 10):
        raise InputError(f"{paths[0]} has under 10 images, so none is left for validation")
    train, validation = known.rows(slice(tenth, None)), known.rows(slice(tenth))
    return Digits({"train": train, "validation": validation, "test": test}, digest(paths))


def _split(image_file: Path, label_file: Path) -> Split:
    images, labels = _idx(image_file, axes=3), _idx(label_file, axes=1)
    if len(images) != len(labels) or labels.max() >= CLASSES:
        raise InputError(f"{label_file} does not hold one digit for each of {len(images)} images")
    return Split((images.flatten(1) / 255).sub_(MEAN).div_(DEVIATION), labels.long())


def _idx(path: Path, axes: int) -> Tensor:
    with reading(path):
        raw, start = gzip.decompress(path.read_bytes()), 4 + 4 * axes
        if raw[:4] != bytes([0, 0, 8, axes]) or len(raw) <= start:
            raise ValueError(f"it is not an idx{axes} file of bytes")
        shape = np.frombuffer(raw, ">u4", axes, offset=4).tolist()
        if math.prod(shape) != len(raw) - start:
            raise ValueError(f"its {len(raw) - start} bytes do not fill the shape {shape}")
    return torch.tensor(np.frombuffer(raw, np.uint8, offset=start)).view(shape)
