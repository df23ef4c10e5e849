"""One pass through the permuted tasks, with the paper's network and optimiser."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import gpm_fast
from studies.mnist.data import CLASSES, Digits, Split
from studies.store import Result
from studies.tables import forgetting_scores

LAYERS = ("first", "second", "head")
BATCH, LEARNING_RATE = 10, 0.01


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's."""

    data: str
    seed: int
    tasks: int
    epochs: int
    split: str = "test"
    batch: int = BATCH
    samples: int = 300
    thresholds: tuple[float, ...] = (0.95, 0.99, 0.99)


class Learner:
    def __init__(self, digits: Digits, settings: Settings, rebalance: bool = False) -> None:
        torch.manual_seed(settings.seed)
        self._train, self._settings = digits.splits["train"], settings
        pixels = self._train.images.shape[1]
        self.permutations = [torch.randperm(pixels) for _ in range(settings.tasks)]
        self.model = network(pixels)
        # A larger batch takes as much larger a step, so that an epoch goes as far.
        rate = LEARNING_RATE * settings.batch / BATCH
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=rate)
        thresholds = dict(zip(LAYERS, settings.thresholds, strict=True))
        self.gpm = gpm_fast.GPM(self.model, thresholds, normalize=False, rebalance=rebalance)
        self.gpm.attach(self.optimizer)

    def learn(self, pixels: Tensor) -> None:
        task = self._train.permuted(pixels)
        for _ in range(self._settings.epochs):
            for images, labels in shuffled_batches(task, self._settings.batch):
                step(self.model, self.optimizer, images, labels)
        recorded = torch.randperm(len(task.labels))[: self._settings.samples]
        self.gpm.consolidate(task.images[recorded].split(2048), progress=False)

    @torch.no_grad()
    def accuracy(self, split: Split, pixels: Tensor) -> float:
        images, labels = split.permuted(pixels)
        return 100 * int((self.model(images).argmax(1) == labels).sum()) / len(labels)

    def ranks(self) -> list[int]:
        return [self.gpm.bases[name].shape[1] for name in LAYERS]


def network(pixels: int) -> nn.Module:
    layers = OrderedDict(
        first=nn.Linear(pixels, 100, bias=False),
        first_relu=nn.ReLU(),
        second=nn.Linear(100, 100, bias=False),
        second_relu=nn.ReLU(),
        head=nn.Linear(100, CLASSES, bias=False),
    )
    return nn.Sequential(layers)


def shuffled_batches(task: Split, batch: int) -> Iterator[tuple[Tensor, Tensor]]:
    images, labels = task.rows(torch.randperm(len(task.labels)))
    return zip(images.split(batch), labels.split(batch), strict=True)


def step(model: nn.Module, optimizer: torch.optim.SGD, images: Tensor, labels: Tensor) -> None:
    optimizer.zero_grad()
    cross_entropy(model(images), labels).backward()
    optimizer.step()


def run(digits: Digits, settings: Settings, rebalance: bool = False) -> Result:
    """Returns the accuracies and ranks of one pass."""
    learner, held_out = Learner(digits, settings, rebalance), digits.splits[settings.split]
    learnt, ranks = [], []
    for pixels in tqdm(learner.permutations, unit="task", leave=False):
        learner.learn(pixels)
        learnt.append(learner.accuracy(held_out, pixels))
        ranks.append(learner.ranks())
    final = [learner.accuracy(held_out, pixels) for pixels in learner.permutations]
    widths = [weight.shape[1] for weight in learner.model.parameters()]
    details = {"learnt": learnt, "final": final, "ranks": ranks, "widths": widths}
    return forgetting_scores(learnt, final) | details
