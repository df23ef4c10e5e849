"""A language model learns a new text. Each method's rate is tuned for learning less KL."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from studies.inputs import one_of, option
from studies.language import plot
from studies.language.run import Recipe, Settings, Sizes, Start, run
from studies.store import Result, Store
from studies.tables import over_seeds, plus_minus, print_table

# Each method has a flag's name, a title, and the recipe at which its search starts.
METHODS = {
    "adamw": ("AdamW", Recipe(2e-4)),
    "lora": ("LoRA", Recipe(8e-4, lora=True)),
    "gpm": ("GPM with AdamW", Recipe(8e-4, memory=True)),
    "rows": ("GPM with rows", Recipe(8e-4, memory=True, rows=True)),
    "rows-alone": ("rows, no memory", Recipe(1e-4, rows=True)),
}
SCORES = {"learnt": 3, "kl": 4, "loss_rise": 4}  # decimals


@dataclass(frozen=True)
class Options(Sizes):
    methods: tuple[str, ...] = option(tuple(METHODS), "to run", one_of(METHODS))
    search_seed: int = option(0, "chooses what the search is taught", int)
    seeds: tuple[int, ...] = option((1, 2, 3), "choose what the test is taught", int)


def main(folder: Path, options: Options, store: Store) -> None:
    start, curves, rows = Start(folder, options), {}, dict[str, Result]()

    def results(title: str, recipe: Recipe, seeds: Sequence[int], split: str) -> list[Result]:
        runs = [Settings(start.setup, recipe, seed, split) for seed in seeds]
        return store.results(f"{split}: {title} at {recipe.rate:g}", runs, partial(run, start))

    def trial(title: str, recipe: Recipe, rate: float) -> Result:
        return results(title, replace(recipe, rate=rate), [options.search_seed], "validation")[0]

    chosen = dict(METHODS[method] for method in options.methods)
    for title, recipe in chosen.items():
        best, curves[title] = search(recipe.rate, partial(trial, title, recipe))
        chosen[title] = replace(recipe, rate=best)
    for title, recipe in chosen.items():
        tested = results(title, recipe, options.seeds, "test")
        rows[title] = {"rate": recipe.rate} | {name: over_seeds(tested, name) for name in SCORES}
    print_table(
        ["method", "rate", "learnt", "KL", "rise in loss"],
        (
            [title, f"{row['rate']:g}", *(plus_minus(row[name], n) for name, n in SCORES.items())]
            for title, row in rows.items()
        ),
    )
    store.publish(options, {"validation": curves, "test": rows}, plot.draw(curves, rows))


def search(first: float, trial: Callable[[float], Result]) -> tuple[float, list[Result]]:
    """Returns the best rate and the curve. Rates double and halve until two lie on each side."""
    best, tried = first, dict[float, Result]()
    while new := [best * f for f in (1, 1 / 2, 2, 1 / 4, 4) if best * f not in tried]:
        tried[new[0]] = trial(new[0])
        # The earliest wins a tie, so that a plateau ends the search.
        best = max(tried, key=lambda rate: net_gain(tried[rate]))
    return best, [{"rate": rate} | tried[rate] for rate in sorted(tried)]


def net_gain(result: Result) -> float:
    """Returns what orders the runs: nats learnt less nats of KL. A run that diverged is last."""
    gain = float(result["learnt"] - result["kl"])
    return -math.inf if math.isnan(gain) else gain
