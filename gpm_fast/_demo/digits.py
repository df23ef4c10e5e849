"""Scikit-learn's 1,797 scans of handwritten digits (E. Alpaydin, UCI repository), in waves."""

from typing import NamedTuple

import torch
from torch import Tensor


class Wave(NamedTuple):
    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor


def load_waves(count: int) -> list[Wave]:
    """Each wave after the first has its pixels in a new order. A quarter is kept for testing."""
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    test = torch.arange(len(labels)) % 4 == 0
    versions = [images, *(images[:, torch.randperm(64)] for _ in range(count - 1))]
    return [Wave(own[~test], labels[~test], own[test], labels[test]) for own in versions]
