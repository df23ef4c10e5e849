"""The plots of the two studies of facts, and the README's, which joins them."""

import json
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from studies.facts.search import low_kl_at
from studies.inputs import InputError, reading
from studies.store import Result

OURS, THEIRS, PALE = "#0b6fb8", "#777777", "#7db6de"


def curves(searches: dict[str, list[Result]], goal: float) -> Figure:
    """Returns accuracy against KL, with a line along each run of the search."""
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    panel = figure.subplots()
    for index, (title, runs) in enumerate(searches.items()):
        best = max(runs, key=partial(low_kl_at, goal))
        for run in runs:
            kl, asked = ([point[name] for point in run["curve"]] for name in ("kl", "asked"))
            style: Result = {"linewidth": 0.7, "markersize": 2, "alpha": 0.35}
            if run is best:
                style = {"linewidth": 2.2, "markersize": 5, "label": title, "zorder": 3}
            panel.plot(kl, asked, "o-", color=f"C{index}", **style)
    panel.axhline(goal, color="black", linestyle=":", linewidth=1)
    panel.set(
        title="Every run of the search, on its way to the goal; the winners are bold",
        xscale="log",
        xlabel="KL from the original model on validation text, nats a token",
        ylabel="right answers to other wordings, %",
    )
    panel.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    return figure


def waves(rows: dict[str, list[Result]]) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    panel = figure.subplots()
    for index, (title, scores) in enumerate(rows.items()):
        _earlier_waves(panel, scores, title, f"C{index}")
    figure.legend(loc="outside right center", title="memory")
    return figure


def headline(facts: Result, rows: dict[str, list[Result]]) -> Figure:
    """Returns each method's KL beside what is left of the earlier waves."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    labels = {
        "AdamW": "AdamW",
        "LoRA": "LoRA",
        "OSF": "PEFT's OSF",
        "Replay": "replay (keeps the text)",
        "GPM on its own text": "GPM, on its own text",
        "GPM": "GPM, on real text",
    }
    shown = {label: facts[title]["kl"] for title, label in labels.items() if title in facts}
    for row, (label, kl) in enumerate(shown.items()):
        color, seeds = OURS if "GPM" in label else THEIRS, kl["seeds"]
        left.plot([min(seeds), max(seeds)], [row, row], color=color)
        left.plot(kl["mean"], row, "o", color=color, markersize=7)
        place = max(seeds), row
        left.annotate(f"{kl['mean']:.2g}", place, (7, 0), textcoords="offset points", va="center")
    left.set(
        title="Side effects of learning new facts", xscale="log", ylim=(len(shown) - 0.5, -0.5)
    )
    left.set_yticks(range(len(shown)), list(shown))
    left.set_xlabel("KL on general text (lower is better)")
    left.margins(x=0.15)
    left.grid(axis="y", alpha=0.3)
    lines = {
        "rebalanced": ("GPM, rebalanced", OURS),
        "appended, full": ("GPM, appended", PALE),
        "none": ("AdamW", THEIRS),
    }
    for title, (label, color) in lines.items():
        if title in rows:
            _earlier_waves(right, rows[title], label, color)
    right.set_title("What is kept, at a fixed size")
    right.legend(frameon=False, loc="lower center", ncols=2, fontsize="small")
    for panel in left, right:
        panel.spines[["top", "right"]].set_visible(False)
    return figure


def _earlier_waves(panel: Axes, scores: list[Result], label: str, color: str) -> None:
    counts, kept = range(2, len(scores) + 1), [wave["earlier"] for wave in scores[1:]]
    panel.plot(counts, [k["mean"] for k in kept], "o-", color=color, label=label, markersize=4)
    low, high = ([end(k["seeds"]) for k in kept] for end in (min, max))
    panel.fill_between(counts, low, high, color=color, alpha=0.2, linewidth=0)
    panel.set(xlabel="waves of facts learnt", ylabel="earlier waves answered, %")
    panel.set(xticks=counts, ylim=(0, 102))


def save_headline(folder: Path) -> None:
    """Writes headline.png from the summaries of both studies in `folder`."""
    summaries = []
    for study in "facts", "facts-waves":
        with reading(path := folder / study / "summary.json"):
            summaries.append(json.loads(path.read_text(encoding="utf-8"))["test"])
    headline(*summaries).savefig(folder / "headline.png", dpi=110)


if __name__ == "__main__":
    parser = ArgumentParser(description=save_headline.__doc__)
    parser.add_argument("folder", type=Path, help="the studies' --out")
    try:
        save_headline(parser.parse_args().folder)
    except InputError as error:
        raise SystemExit(error) from error
