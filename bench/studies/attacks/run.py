"""One recipe's passes through the waves, scored by average precision at the end."""

from collections import OrderedDict
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor, nn

from studies.attacks.data import NORMAL, Sizes, Traffic
from studies.attacks.methods import GPM, METHODS, Recipe, Wave
from studies.store import Result


@dataclass(frozen=True)
class Settings:
    data: str
    sizes: Sizes
    width: int
    batch: int
    recipe: Recipe
    seeds: tuple[int, ...]
    split: str
    draws: int = 1  # of the noise, for each seed


def run(traffic: Traffic, settings: Settings) -> Result:
    """Returns the mean score, and each seed's passes. Those of a seed differ only in the noise."""
    passes = [
        [one_pass(traffic, settings, seed) for _ in range(settings.draws)]
        for seed in settings.seeds
    ]
    by_seed = [fmean(draw["precision"] for draw in draws) for draws in passes]
    result = {"precision": fmean(by_seed), "seeds": by_seed}
    # The search needs only the scores, and the details would make its file many times as long.
    return result | {"passes": passes} if settings.split == "test" else result


def one_pass(traffic: Traffic, settings: Settings, seed: int) -> Result:
    torch.manual_seed(seed)
    waves = draw_waves(traffic, settings.sizes)
    held_out, recipe = traffic.splits[settings.split], settings.recipe
    model = network(held_out[NORMAL].shape[1], settings.width)
    learner = METHODS[recipe.method](model, recipe, settings.batch)
    for wave in waves.values():
        learner.learn(wave)
    with torch.no_grad():
        scores = {label: model(rows)[:, 0] for label, rows in held_out.items()}
    final = {name: average_precision(scores[name], scores[NORMAL]) for name in waves}
    result: Result = {"precision": fmean(final.values()), "final": final}
    if isinstance(learner, GPM):
        attacks, normal = [held_out[name] for name in waves], [held_out[NORMAL]]
        parts = {"all traffic": attacks + normal, "attacks": attacks, "normal traffic": normal}
        result["ranks"] = {name: basis.shape[1] for name, basis in learner.gpm.bases.items()}
        result["coverage"] = {
            name: dict(learner.gpm.coverage(rows, progress=False)) for name, rows in parts.items()
        }
    return result | {"bytes_stored": learner.bytes_stored()}


def draw_waves(traffic: Traffic, sizes: Sizes) -> dict[str, Wave]:
    """Returns the waves in an order, and with rows, that torch's global generator draws."""
    names = [traffic.attacks[index] for index in torch.randperm(sizes.waves).tolist()]
    train = {
        name: rows[torch.randperm(len(rows))] for name, rows in traffic.splits["train"].items()
    }
    return {
        name: Wave(train[name][: sizes.examples], normal)
        for name, normal in zip(names, train[NORMAL].split(sizes.normal), strict=False)
    }


def network(features: int, width: int) -> nn.Sequential:
    layers = OrderedDict(
        first=nn.Linear(features, width),
        first_relu=nn.ReLU(),
        second=nn.Linear(width, width),
        second_relu=nn.ReLU(),
        head=nn.Linear(width, 1),
    )
    return nn.Sequential(layers)


def average_precision(attacks: Tensor, normal: Tensor) -> float:
    """Returns the mean, over the attacks, of the precision of an alarm at that attack's score."""
    if not (attacks.isfinite().all() and normal.isfinite().all()):
        return 0.0  # A run that diverged must come last.
    caught, false = (
        len(s) - torch.searchsorted(s.sort().values, attacks) for s in (attacks, normal)
    )
    return float((caught / (caught + false)).mean())
