"""Results as the docs show them."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from studies.store import Result


def forgetting_scores(learnt: Sequence[float], final: Sequence[float]) -> Result:
    """From each task's accuracy just after it was learnt, and after the last task."""
    changes = [end - start for start, end in zip(learnt[:-1], final[:-1], strict=True)]
    return {"accuracy": fmean(final), "backward_transfer": fmean(changes or [0.0])}


def over_seeds(results: Sequence[Result], name: str) -> Result:
    values = [result[name] for result in results]
    return {"mean": fmean(values), "sd": stdev(values) if values[1:] else None, "seeds": values}


def plus_minus(spread: Result, digits: int = 2) -> str:
    deviation = "" if spread["sd"] is None else f" ± {spread['sd']:.{digits}f}"
    return f"{spread['mean']:.{digits}f}{deviation}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print("", *("| " + " | ".join(map(str, line)) + " |" for line in lines), "", sep="\n")
