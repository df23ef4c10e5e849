"""Training on one wave after another."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gpm_fast import GPM
from gpm_fast._cli.demo.digits import Wave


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
