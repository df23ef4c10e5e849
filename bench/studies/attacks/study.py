"""A small network learns NSL-KDD's attacks in waves. It is network traffic, and not payments."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from studies.attacks import data, plot
from studies.attacks.methods import DELTA, METHODS, Recipe
from studies.attacks.run import Settings, run
from studies.attacks.search import Grid, is_surrounded, search
from studies.inputs import option, positive
from studies.store import Result, Store
from studies.tables import over_seeds, plus_minus, print_table

FIRST_RATE, RATES = 3e-3, (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
STRENGTHS = (1, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6)
SHARES = (0.005, 0.015, 0.03, 0.06, 0.125, 0.25, 0.5)
THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997, 0.999)


@dataclass(frozen=True)
class Options(data.Sizes):
    search_seeds: tuple[int, ...] = option((10, 11, 12), "the orders that score a trial", int)
    seeds: tuple[int, ...] = option((0, 1, 2), "the orders of the test", int)
    trials: int = option(16, "for each method", positive(int, most=50))
    epsilons: tuple[float, ...] = option((8.0, 3.0, 1.0), f"of the recordings, at δ = {DELTA}")
    draws: int = option(5, "of the noise, for each seed of the test")
    buffer: int = option(10, "rows of each attack that replay keeps")
    width: int = option(128, "of the two hidden layers")
    steps: int = option(200, "for each wave; the methods without a knob tune them")
    batch: int = option(128, "rows")


def contenders(options: Options) -> dict[str, tuple[Recipe, Grid]]:
    """Returns each method's first recipe and its grid: the rate, and one more setting."""
    recipe = partial(Recipe, rate=FIRST_RATE, steps=options.steps)
    steps = sorted({max(1, int(options.steps * 2**power)) for power in range(-4, 3)})
    gpm = recipe("GPM", knob=0.95)
    own: dict[str, tuple[Recipe, Grid]] = {
        "plain": (recipe("Plain"), {"steps": steps}),
        "EWC": (recipe("EWC", knob=1e3), {"knob": STRENGTHS}),
        "replay": (recipe("Replay", knob=0.06, buffer=options.buffer), {"knob": SHARES}),
        "all data": (recipe("AllData"), {"steps": steps}),
        "GPM": (gpm, {"knob": THRESHOLDS}),
        "GPM, recording all traffic": (replace(gpm, method="GPMOnAll"), {"knob": THRESHOLDS}),
    }
    for epsilon in sorted(options.epsilons, reverse=True):
        own[f"GPM at ε = {epsilon:g}"] = replace(gpm, epsilon=epsilon), {"knob": THRESHOLDS}
    return {title: (first, {"rate": RATES, **grid}) for title, (first, grid) in own.items()}


def main(folder: Path, options: Options, store: Store) -> None:
    sizes = data.Sizes(*(getattr(options, field.name) for field in fields(data.Sizes)))
    traffic = data.load(folder, sizes)
    settings = partial(Settings, traffic.digest, sizes, options.width, options.batch)

    def result(title: str, of: Settings) -> Result:
        return store.results(f"{of.split}: {title}", [of], partial(run, traffic))[0]

    def score(title: str, recipe: Recipe) -> float:
        trial = settings(recipe, options.search_seeds, "validation")
        return float(result(title, trial)["precision"])

    rows, searches = dict[str, Result](), {}
    for title, (first, grid) in contenders(options).items():
        tried = search(first, grid, partial(score, title), options.trials)
        searches[title] = [asdict(recipe) | {"precision": value} for recipe, value in tried.items()]
        best = next(iter(tried))
        draws = options.draws if best.epsilon else 1
        tested = result(title, settings(best, options.seeds, "test", draws))
        rows[title] = _row(best, tested) | {"surrounded": is_surrounded(best, grid, tried)}
    # Coverage follows the threshold, so the two ways of recording are also compared at one recipe.
    shared = Recipe(**rows["GPM, recording all traffic"]["recipe"])
    recordings = {}
    for title, method in (("attacks", "GPM"), ("all traffic", "GPMOnAll")):
        recipe = replace(shared, method=method)
        tested = result(f"recording {title}", settings(recipe, options.seeds, "test"))
        recordings[title] = _row(recipe, tested)
    print_table(
        ["method", "average precision", "bytes stored", "keeps rows", "rate", "steps", "knob"],
        (_cells(title, row) for title, row in rows.items()),
    )
    # Average precision depends on this share, and a detector that guesses scores about as much.
    facts = {"attacks": traffic.attacks, "share_of_attacks": 1 / (1 + sizes.odds), "delta": DELTA}
    print(f"Attacks are {facts['share_of_attacks']:.1%} of the rows on which each kind is scored.")
    results = {"test": rows, "recordings": recordings, "validation": searches}
    store.publish(options, facts | results, plot.draw(rows))


def _row(recipe: Recipe, tested: Result) -> Result:
    passes = [draw for draws in tested["passes"] for draw in draws]
    means = _mean(passes)
    return {
        "recipe": asdict(recipe),
        "precision": over_seeds([_mean(draws) for draws in tested["passes"]], "precision"),
        "passes": [one["precision"] for one in passes],
        "by_attack": means["final"],
        "bytes_stored": round(means["bytes_stored"]),
        "keeps_rows": METHODS[recipe.method].keeps_rows,
    } | {name: means[name] for name in ("ranks", "coverage") if name in means}


def _mean(values: Sequence[Any]) -> Any:
    """Returns the mean of numbers, or of each entry of nested dicts."""
    if isinstance(values[0], dict):
        return {name: _mean([value[name] for value in values]) for name in values[0]}
    return fmean(values)


def _cells(title: str, row: Result) -> list[object]:
    recipe, keeps = row["recipe"], "yes" if row["keeps_rows"] else "no"
    chosen = (f"{recipe[name]:g}" if recipe[name] else "" for name in ("rate", "steps", "knob"))
    return [title, plus_minus(row["precision"], 3), f"{row['bytes_stored']:,}", keeps, *chosen]
