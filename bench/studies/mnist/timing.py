"""A whole training step under `GPM.attach`, against one with the paper's dense projector."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

import gpm_fast
from studies.clock import Clock
from studies.inputs import option
from studies.mnist import data
from studies.mnist.run import (
    BATCH,
    LEARNING_RATE,
    Learner,
    Settings,
    network,
    shuffled_batches,
    step,
)
from studies.store import Result, Store
from studies.tables import print_table


@dataclass(frozen=True)
class Options:
    seed: int = option(0, "for the tasks", int)
    after: tuple[int, ...] = option(tuple(range(1, 10)), "time the task that follows this many")
    rounds: int = option(9, "in which the contenders take turns")
    steps: int = option(256, "in a round")


def main(folder: Path, options: Options, store: Store) -> None:
    digits, last = data.load(folder), max(options.after)
    store.create()
    # The first layer's rank depends on the images alone, and the others' little on the training.
    learner = Learner(digits, Settings(digits.digest, options.seed, last + 1, epochs=1, batch=100))
    rows: list[Result] = []
    for done in tqdm(range(1, last + 1), unit="task"):
        learner.learn(learner.permutations[done - 1])
        if done in options.after:
            task = digits.splits["train"].permuted(learner.permutations[done])
            times = _step_times(learner, task, options)
            ratio = times["gpm_fast"] / times["dense"]
            rows.append({"after": done, "ranks": learner.ranks(), "ms": times, "over_dense": ratio})
    print_table(
        ["after task", "ranks", *(f"{name}, ms" for name in rows[0]["ms"]), "gpm_fast / dense"],
        map(_cells, rows),
    )
    store.publish(options, {"steps": rows})


def attach_dense(model: nn.Module, optimizer: torch.optim.SGD, bases: list[Tensor]) -> None:
    """The paper's `g − g (M Mᵀ)`, with the d × d matrix made once."""
    projectors = [basis @ basis.T for basis in bases]

    def project(*_: object) -> None:
        for weight, projector in zip(model.parameters(), projectors, strict=True):
            assert weight.grad is not None
            weight.grad -= weight.grad @ projector

    optimizer.register_step_pre_hook(project)


def _step_times(learner: Learner, task: data.Split, options: Options) -> dict[str, float]:
    contenders = {}
    for name in ("unprotected", "dense", "gpm_fast"):
        model = network(task.images.shape[1])
        model.load_state_dict(learner.model.state_dict())
        contenders[name] = model, torch.optim.SGD(model.parameters(), LEARNING_RATE)
    attach_dense(*contenders["dense"], list(learner.gpm.bases.values()))
    gpm = gpm_fast.GPM(contenders["gpm_fast"][0])
    gpm.load_state_dict(learner.gpm.state_dict())
    gpm.attach(contenders["gpm_fast"][1])
    clock, batches = Clock(), []
    for _ in range(options.rounds + 1):
        batches = list(islice(shuffled_batches(task, BATCH), options.steps))
        for name, (model, optimizer) in contenders.items():
            with clock.timing(name):
                for images, labels in batches:
                    step(model, optimizer, images, labels)
    return {name: 1e3 * seconds / len(batches) for name, seconds in clock.medians().items()}


def _cells(row: Result) -> list[object]:
    times = (f"{ms:.2f}" for ms in row["ms"].values())
    return [row["after"], ", ".join(map(str, row["ranks"])), *times, f"{row['over_dense']:.2f}"]
