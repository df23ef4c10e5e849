"""A language model learns waves of made-up facts, with a memory that is appended or rebalanced."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean

from studies.facts import data, plot
from studies.facts.run import Learner, Recipe
from studies.facts.search import check_unseen, climb
from studies.facts.start import Memory, Setup, Sizes, Start, record
from studies.inputs import InputError, one_of, option
from studies.store import Result, Store
from studies.tables import over_seeds, plus_minus, print_table

METHODS = "adamw", "appended", "growing", "rebalanced", "weighted"


@dataclass(frozen=True)
class Options(Sizes):
    methods: tuple[str, ...] = option(METHODS, "to run", one_of(METHODS))
    search_seed: int = option(0, "chooses the facts of the search, on the fewest waves", int)
    seeds: tuple[int, ...] = option((1, 2, 3), "choose the facts of the test", int)
    waves: tuple[int, ...] = option((4, 10), "the table has a row after each of these")
    steps: int = option(48, "for each wave")
    rate: float = option(4e-4, "the learning rate at which each search starts")
    max_rank: int = option(128, "the memory's size")
    growth: int = option(32, "what each wave adds to max_rank, if it grows")
    weight: float = option(4.0, "how many waves the general text counts as, if weighted")


@dataclass(frozen=True)
class Settings:
    setup: Setup
    recipe: Recipe
    waves: tuple[int, ...]
    steps: int
    seed: int = 0
    growth: int = 0


def main(folder: Path, options: Options, store: Store) -> None:
    if min(options.waves) < 2:
        raise InputError("--waves must be 2 or more, so that there is an earlier wave")
    check_unseen(options.seeds, options.search_seed)
    data.waves(0, max(options.waves), options.facts)  # Too many facts are refused before any work.
    start, rows, rates = Start(folder, options), {}, {}
    for method in options.methods:
        title, settings = _contender(method, start.setup, options)
        trial = replace(settings, waves=settings.waves[:1], seed=options.search_seed)
        best = _tuned(start, store, title, trial)
        rates[title] = best.rate
        runs = [replace(settings, recipe=best, seed=seed) for seed in options.seeds]
        results = store.results(f"test: {title}", runs, partial(run, start))
        by_wave = zip(*(result["waves"] for result in results), strict=True)
        rows[title] = [{name: over_seeds(at, name) for name in at[0]} for at in by_wave]
    accuracies = ["earlier waves, %", "first wave, %", "newest wave, %"]
    print_table(
        ["after", "memory", "rate", *accuracies, "KL", "k"],
        (
            [f"{count} waves", title, f"{rates[title]:g}", *_cells(waves[count - 1])]
            for count in sorted(options.waves)
            for title, waves in rows.items()
        ),
    )
    store.publish(options, {"rates": rates, "test": rows}, plot.waves(rows))


def _tuned(start: Start, store: Store, title: str, trial: Settings) -> Recipe:
    """Returns the recipe that ends the trial with the best mean accuracy over all its waves."""

    def results(recipes: Sequence[Recipe]) -> list[Result]:
        runs = [replace(trial, recipe=recipe) for recipe in recipes]
        return store.results(f"search: {title}", runs, partial(run, start))

    return climb(trial.recipe, results, lambda r: (fmean(r["accuracies"][-1]),), start.width)[0]


def _contender(method: str, setup: Setup, options: Options) -> tuple[str, Settings]:
    def settings(memory: Memory | None, growth: int = 0) -> Settings:
        recipe = Recipe(options.rate, memory=memory)
        return Settings(setup, recipe, tuple(sorted(options.waves)), options.steps, growth=growth)

    appended, growth, weight = Memory(options.max_rank), options.growth, options.weight
    rebalanced = replace(appended, rebalance=True)
    return {
        "adamw": ("none", settings(None)),
        "appended": ("appended, full", settings(appended)),
        "growing": (f"appended, {growth} more a wave", settings(appended, growth)),
        "rebalanced": ("rebalanced", settings(rebalanced)),
        "weighted": (
            f"rebalanced, weight {weight:g}",
            settings(replace(rebalanced, weight=weight)),
        ),
    }[method]


def run(start: Start, settings: Settings) -> Result:
    """Returns the scores after each wave. No wave is seen again once it is recorded."""
    learner, memory = Learner(start, settings.recipe, settings.seed), settings.recipe.memory
    asked, scores, accuracies = [], [], []
    waves = data.waves(settings.seed, max(settings.waves), settings.setup.facts)
    for count, wave in enumerate(waves, 1):
        taught = start.questions(wave.taught)
        asked.append(start.questions(wave.asked))
        list(islice(learner.steps(taught), settings.steps))
        accuracies.append(now := [start.accuracy(learner.top, questions) for questions in asked])
        scores.append({"first": now[0], "newest": now[-1]})
        if count > 1:
            scores[-1]["earlier"] = fmean(now[:-1])
        if count in settings.waves:
            scores[-1] |= start.drift(learner.top, "test")
        if learner.gpm and memory and memory.max_rank:
            scores[-1]["rank"] = max(basis.shape[1] for basis in learner.gpm.bases.values())
            if count < len(waves):
                cap = memory.max_rank + count * settings.growth
                record(learner.gpm, learner.top, taught.states, max_rank=cap)
    return {"waves": scores, "accuracies": accuracies}


def _cells(scores: Result) -> list[object]:
    accuracies = (plus_minus(scores[name], 0) for name in ("earlier", "first", "newest"))
    rank = round(scores["rank"]["mean"]) if "rank" in scores else "-"
    return [*accuracies, plus_minus(scores["kl"], 3), rank]
