"""Scikit-learn's 1,797 scans of handwritten digits (E. Alpaydin, UCI repository), in waves."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate


class Wave(NamedTuple):
    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor


def load_waves(count: int, side: int = 8) -> list[Wave]:
    """Return waves of side × side images, each after the first with its pixels in a new order.

    A quarter of the images is kept for testing.
    """
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    images = interpolate(images.view(-1, 1, 8, 8), side, mode="bilinear").flatten(1)
    test = torch.arange(len(labels)) % 4 == 0
    versions = [images, *(images[:, torch.randperm(side**2)] for _ in range(count - 1))]
    return [Wave(own[~test], labels[~test], own[test], labels[test]) for own in versions]
