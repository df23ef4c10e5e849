"""Permuted MNIST with the paper's settings, and with settings chosen on the validation images."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from studies.inputs import option, share
from studies.mnist import data, plot
from studies.mnist.run import LAYERS, Settings, run
from studies.store import Result, Store
from studies.tables import over_seeds, plus_minus, print_table


@dataclass(frozen=True)
class Options:
    seeds: tuple[int, ...] = option((0, 1, 2), "the search takes the first", int)
    tasks: int = option(10, "permutations")
    epochs: int = option(5, "for each task")
    first: tuple[float, ...] = option((0.8, 0.85, 0.9, 0.95, 0.99), "thresholds to try", share)
    second: tuple[float, ...] = option((0.95, 0.99, 0.999), "thresholds to try", share)
    head: tuple[float, ...] = option((0.95, 0.99, 0.999), "thresholds to try", share)
    samples: tuple[int, ...] = option((300, 10_000, 54_000), "sizes of a recording to try")
    start_samples: int = option(10_000, "the size of a recording while thresholds are tried")


def main(folder: Path, options: Options, store: Store) -> None:
    digits = data.load(folder)
    paper = Settings(digits.digest, options.seeds[0], options.tasks, options.epochs)
    best, sweeps = search(digits, paper, options, store)
    contenders = {
        "paper": paper,
        "chosen": replace(paper, samples=best.samples, thresholds=best.thresholds),
    }
    runs = [replace(one, seed=seed) for one in contenders.values() for seed in options.seeds]
    results, seeds = store.results("test", runs, partial(run, digits)), len(options.seeds)
    rows = {
        name: _row(settings, results[index * seeds :][:seeds])
        for index, (name, settings) in enumerate(contenders.items())
    }
    print_table(
        ["settings", "samples", "thresholds", "accuracy, %", "backward transfer", "final ranks"],
        (_cells(name, row) for name, row in rows.items()),
    )
    store.publish(options, {"test": rows, "validation": sweeps}, plot.draw(sweeps))


def search(
    digits: data.Digits, paper: Settings, options: Options, store: Store
) -> tuple[Settings, dict[str, list[Result]]]:
    """One setting at a time, each sweep starting from the best of the one before."""
    highest = tuple(max(getattr(options, layer)) for layer in LAYERS)
    best = replace(paper, split="validation", samples=options.start_samples, thresholds=highest)
    sweeps = {}
    for knob in (*LAYERS, "samples"):
        trials = [_changed(best, knob, value) for value in sorted(set(getattr(options, knob)))]
        results = store.results(f"search: {knob}", trials, partial(run, digits))
        sweeps[knob] = [asdict(t) | _outcome(r) for t, r in zip(trials, results, strict=True)]
        best = trials[max(range(len(trials)), key=lambda index: results[index]["accuracy"])]
    return best, sweeps


def _changed(settings: Settings, knob: str, value: float) -> Settings:
    if knob == "samples":
        return replace(settings, samples=int(value))
    thresholds = dict(zip(LAYERS, settings.thresholds, strict=True))
    return replace(settings, thresholds=tuple((thresholds | {knob: value}).values()))


def _outcome(result: Result) -> Result:
    used = [k / d for k, d in zip(result["ranks"][-1], result["widths"], strict=True)]
    scores = {name: result[name] for name in ("accuracy", "backward_transfer")}
    return scores | {"when_learnt": sum(result["learnt"]) / len(result["learnt"]), "used": used}


def _row(settings: Settings, results: list[Result]) -> Result:
    final_ranks = zip(*(result["ranks"][-1] for result in results), strict=True)
    return {
        "samples": settings.samples,
        "thresholds": settings.thresholds,
        "accuracy": over_seeds(results, "accuracy"),
        "backward_transfer": over_seeds(results, "backward_transfer"),
        "ranks": [round(sum(ranks) / len(ranks)) for ranks in final_ranks],
    }


def _cells(name: str, row: Result) -> list[object]:
    thresholds, ranks = (", ".join(map(str, row[key])) for key in ("thresholds", "ranks"))
    scores = (plus_minus(row[key]) for key in ("accuracy", "backward_transfer"))
    return [name, row["samples"], thresholds, *scores, ranks]
