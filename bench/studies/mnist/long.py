"""Permuted MNIST with more tasks than an appended memory has room for."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from studies.inputs import option, share
from studies.mnist import data
from studies.mnist.run import Settings, run
from studies.store import Result, Store
from studies.tables import over_seeds, plus_minus, print_table

UPPER_THRESHOLDS = 0.999, 0.99  # The ten-task study chose these for the second layer and the head.


@dataclass(frozen=True)
class Options:
    seeds: tuple[int, ...] = option((0, 1, 2), "the other thresholds take the first", int)
    tasks: int = option(30, "permutations, of one epoch each")
    batch: int = option(100, "images in a step")
    samples: int = option(10_000, "the size of a recording")
    threshold: float = option(0.9, "the first layer's", share)
    others: tuple[float, ...] = option((0.8,), "more thresholds, with one seed", share)


@dataclass(frozen=True)
class LongSettings(Settings):
    rebalance: bool = False


def main(folder: Path, options: Options, store: Store) -> None:
    digits, rows = data.load(folder), []
    for threshold in dict.fromkeys((options.threshold, *options.others)):
        for rebalance in (False, True):
            seeds = options.seeds if threshold == options.threshold else options.seeds[:1]
            runs = [_settings(digits, options, seed, threshold, rebalance) for seed in seeds]
            memory = "rebalanced" if rebalance else "appended"
            results = store.results(f"{memory}, {threshold}", runs, partial(_run, digits))
            rows.append({"memory": memory, "threshold": threshold} | _row(results))
    print_table(
        ["memory", "threshold", "accuracy, %", "backward transfer", "last task", "first layer's k"],
        map(_cells, rows),
    )
    store.publish(options, {"test": rows})


def _settings(
    digits: data.Digits, options: Options, seed: int, threshold: float, rebalance: bool
) -> LongSettings:
    return LongSettings(
        digits.digest,
        seed,
        options.tasks,
        epochs=1,
        batch=options.batch,
        samples=options.samples,
        thresholds=(threshold, *UPPER_THRESHOLDS),
        rebalance=rebalance,
    )


def _run(digits: data.Digits, settings: LongSettings) -> Result:
    return run(digits, settings, settings.rebalance)


def _row(results: list[Result]) -> Result:
    return {
        "accuracy": over_seeds(results, "accuracy"),
        "backward_transfer": over_seeds(results, "backward_transfer"),
        "last_task": fmean(result["final"][-1] for result in results),
        "rank": round(fmean(result["ranks"][-1][0] for result in results)),
    }


def _cells(row: Result) -> list[object]:
    scores = (plus_minus(row[name], 1) for name in ("accuracy", "backward_transfer"))
    return [row["memory"], row["threshold"], *scores, f"{row['last_task']:.1f}", row["rank"]]
