"""Plain fine-tuning of a detector, and the ways not to forget."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import gpm_fast

DELTA = 1e-6


@dataclass(frozen=True)
class Recipe:
    method: str
    rate: float
    steps: int  # for each wave
    knob: float = 0  # EWC's strength, replay's share of a batch, GPM's threshold
    epsilon: float | None = None
    buffer: int = 0  # replayed rows of each attack


class Wave(NamedTuple):
    attacks: Tensor
    normal: Tensor

    def rows(self) -> Tensor:
        return torch.cat([self.attacks, self.normal])


class Plain:
    keeps_rows = False

    def __init__(self, model: nn.Sequential, recipe: Recipe, batch: int) -> None:
        self.model, self.recipe, self.batch = model, recipe, batch
        self.prepare()

    def prepare(self) -> None:
        """Sets up what the method keeps."""

    def learn(self, wave: Wave) -> None:
        optimizer = self.optimizer()
        for rows, labels in zip(*self.batches(wave), strict=True):
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(self.model(rows)[:, 0], labels).backward()
            optimizer.step()
        self.remember(wave)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            self.model.parameters(), self.recipe.rate, weight_decay=0, fused=True
        )

    def batches(self, wave: Wave) -> tuple[Tensor, Tensor]:
        """Returns the rows and the labels of every step, drawn with replacement."""
        rows = wave.rows()
        drawn = torch.randint(len(rows), (self.recipe.steps, self.batch))
        return rows[drawn], (drawn < len(wave.attacks)).float()

    def remember(self, wave: Wave) -> None:
        """Takes the last look at a wave."""

    def bytes_stored(self) -> int:
        """Returns the size of what is kept beside the model."""
        return 0


class EWC(Plain):
    """Online EWC sums diagonal Fisher matrices, and pulls toward the last weights."""

    def prepare(self) -> None:
        self._weights = list(self.model.parameters())
        self._fisher = [torch.zeros_like(weight) for weight in self._weights]
        self._anchors: list[Tensor] = []

    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = super().optimizer()
        if self._anchors:
            optimizer.register_step_pre_hook(self._add_penalty_gradient)
        return optimizer

    @torch.no_grad()
    def _add_penalty_gradient(self, *_: object) -> None:
        for weight, fisher, anchor in zip(self._weights, self._fisher, self._anchors, strict=True):
            assert weight.grad is not None
            weight.grad.addcmul_(fisher, weight - anchor, value=self.recipe.knob)

    def remember(self, wave: Wave) -> None:
        # On validation rows, the whole wave served EWC better than its attacks alone.
        for total, part in zip(self._fisher, fisher(self.model, wave.rows()), strict=True):
            total += part
        self._anchors = [weight.detach().clone() for weight in self._weights]

    def bytes_stored(self) -> int:
        # Between waves the anchors are the model itself. GPM's are not counted either.
        return sum(tensor.nbytes for tensor in self._fisher)


class Replay(Plain):
    """A few rows of each old attack fill a share of every batch. Normal traffic comes anew."""

    keeps_rows = True

    def prepare(self) -> None:
        self._buffer = torch.empty(0)

    def batches(self, wave: Wave) -> tuple[Tensor, Tensor]:
        rows, labels = super().batches(wave)
        if len(self._buffer):
            count = math.ceil(self.recipe.knob * self.batch)
            rows[:, :count] = self._buffer[torch.randint(len(self._buffer), (len(rows), count))]
            labels[:, :count] = 1
        return rows, labels

    def remember(self, wave: Wave) -> None:
        self._buffer = torch.cat([self._buffer, wave.attacks[: self.recipe.buffer]])

    def bytes_stored(self) -> int:
        return self._buffer.nbytes


class AllData(Plain):
    """Each wave joins all earlier ones."""

    keeps_rows = True

    def prepare(self) -> None:
        self._kept = Wave(torch.empty(0), torch.empty(0))

    def learn(self, wave: Wave) -> None:
        self._kept = Wave(*map(torch.cat, zip(self._kept, wave, strict=True)))
        super().learn(self._kept)

    def bytes_stored(self) -> int:
        return sum(rows.nbytes for rows in self._kept)


class GPM(Plain):
    """GPM records only the attacks, since normal traffic comes again in every wave."""

    def prepare(self) -> None:
        self.gpm = gpm_fast.GPM(self.model, threshold=self.recipe.knob)

    def optimizer(self) -> torch.optim.Optimizer:
        self.gpm.attach(optimizer := super().optimizer())
        return optimizer

    def recorded(self, wave: Wave) -> Tensor:
        return wave.attacks

    def remember(self, wave: Wave) -> None:
        batches, epsilon = [self.recorded(wave)], self.recipe.epsilon
        if epsilon is None:
            self.gpm.consolidate(batches, progress=False)
        else:
            self.gpm.consolidate(batches, epsilon=epsilon, delta=DELTA, progress=False)

    def bytes_stored(self) -> int:
        return self.gpm.report().bytes_stored


class GPMOnAll(GPM):
    """GPM records the attacks and the normal traffic together."""

    def recorded(self, wave: Wave) -> Tensor:
        return wave.rows()


METHODS = {method.__name__: method for method in (Plain, EWC, Replay, AllData, GPM, GPMOnAll)}


def fisher(model: nn.Sequential, rows: Tensor) -> list[Tensor]:
    """Returns the exact diagonal of the Fisher matrix for each parameter, from one backward pass.

    A row's gradient in a linear layer is an outer product, and so is its square.
    """
    inputs, outputs = [], []
    for layer in model:
        before, rows = rows, layer(rows)
        if isinstance(layer, nn.Linear):
            inputs.append(before.detach())
            outputs.append(rows)
    variances, parts = rows.detach().sigmoid() * (-rows.detach()).sigmoid(), []
    for given, grad in zip(inputs, torch.autograd.grad(rows.sum(), outputs), strict=True):
        squares = variances * grad.square() / len(rows)
        parts += [squares.T @ given.square(), squares.sum(0)]
    return parts
