"""A language model learns made-up facts. Each method is tuned to move it as little as it can."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from studies.facts import data, plot
from studies.facts.run import Recipe, Settings, run
from studies.facts.search import check_unseen, climb, low_kl_at
from studies.facts.start import Memory, Sizes, Start
from studies.inputs import one_of, option, positive
from studies.store import Result, Store
from studies.tables import over_seeds, plus_minus, print_table

# Each method has a flag's name, a title, and the recipe at which its search starts.
METHODS = {
    "adamw": ("AdamW", Recipe(1e-4)),
    "lora": ("LoRA", Recipe(1e-4, lora_rank=767)),
    "osf": ("OSF", Recipe(2e-4, osf_rank=96)),
    "replay": ("Replay", Recipe(2e-4, replay=4.0)),
    "gpm": ("GPM", Recipe(8e-4, memory=Memory())),
    "rows": ("GPM with rows", Recipe(8e-4, memory=Memory(), rows=True)),
    "generated": ("GPM on its own text", Recipe(4e-4, memory=Memory(generated=True))),
    "gpm-lora": ("LoRA under GPM", Recipe(1.6e-3, lora_rank=64, memory=Memory())),
}
# Each of these changes one setting of the recommended recipe. The plot leaves them out.
ABLATIONS = {
    "small": ("GPM, max_rank 32", Recipe(2e-4, memory=Memory(max_rank=32))),
    "uncapped": ("GPM, no max_rank", Recipe(8e-4, memory=Memory(max_rank=None))),
    "raw": ("GPM, not normalised", Recipe(2e-4, memory=Memory(normalize=False))),
}
CONTENDERS = METHODS | ABLATIONS
SCORES = {"asked": 1, "kl": 3, "loss_rise": 3, "kl_unrecorded": 3, "kl_countries": 2}  # decimals


@dataclass(frozen=True)
class Options(Sizes):
    methods: tuple[str, ...] = option(tuple(CONTENDERS), "to run", one_of(CONTENDERS))
    search_seed: int = option(0, "chooses the facts of the search", int)
    seeds: tuple[int, ...] = option((1, 2, 3), "choose the facts of the test", int)
    goal: float = option(95.0, "the percentage on other wordings", positive(float, most=100))
    steps: int = option(256, "the most in the search; the test allows twice as many")


def main(folder: Path, options: Options, store: Store) -> None:
    check_unseen(options.seeds, options.search_seed)
    data.waves(0, 1, options.facts)  # Too many facts are refused before any work.
    start, rows, searches = Start(folder, options), {}, {}

    def results(title: str, recipes: Sequence[Recipe]) -> list[Result]:
        runs = [_settings(start, options, recipe) for recipe in recipes]
        return store.results(f"search: {title}", runs, partial(run, start))

    for method in options.methods:
        (title, first), merit = CONTENDERS[method], partial(low_kl_at, options.goal)
        best, tried = climb(first, partial(results, title), merit, start.width)
        if method in METHODS:
            searches[title] = list(tried.values())
        chosen = replace(_settings(start, options, best), most_steps=2 * options.steps, test=True)
        runs = [replace(chosen, seed=seed) for seed in options.seeds]
        rows[title] = _row(best, store.results(f"test: {title}", runs, partial(run, start)))
    header = ["method", "chosen", "steps", "other wordings, %", "KL", "rise in loss"]
    print_table(
        [*header, "KL, Shakespeare", "KL, real countries"],
        (_cells(title, row) for title, row in rows.items()),
    )
    figure = plot.curves(searches, options.goal) if searches else None
    store.publish(options, {"test": rows}, figure)


def _settings(start: Start, options: Options, recipe: Recipe) -> Settings:
    # Replay goes on lowering the KL after the goal, so it trains until it has seen all its text.
    least = min(options.recorded, options.steps) if recipe.replay else 1
    return Settings(start.setup, recipe, options.search_seed, options.goal, least, options.steps)


def _row(recipe: Recipe, results: Sequence[Result]) -> Result:
    return {
        "recipe": asdict(recipe),
        "steps": fmean(result["steps"] for result in results),
        "bytes_stored": results[0].get("bytes_stored"),
    } | {name: over_seeds(results, name) for name in SCORES}


def _cells(title: str, row: Result) -> list[object]:
    words = {"rate": "rate", "lora_rank": "rank", "osf_rank": "rank", "replay": "weight"}
    recipe = row["recipe"]
    chosen = ", ".join(f"{word} {recipe[name]:g}" for name, word in words.items() if recipe[name])
    scores = (plus_minus(row[name], digits) for name, digits in SCORES.items())
    return [title, chosen, round(row["steps"]), *scores]
