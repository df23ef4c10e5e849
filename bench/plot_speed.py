"""Draws the results of `gpm-fast bench --json`: the speed-up over each row's fastest peer."""

import json
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from gpm_fast._cli.bench.results import Row


def speed_ups(results: dict[str, Any]) -> dict[str, float]:
    """Return each workload's ratio to its fastest peer."""
    rows = (Row(**row) for row in results["rows"])
    return {row.workload: row.speed_up(row.fastest_peer) for row in rows if row.fastest_peer}


def draw(results: dict[str, Any]) -> Figure:
    ratios = speed_ups(results)
    figure = Figure(figsize=(8, 1.2 + 0.25 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.set(title=results["hardware"], xlabel="the fastest peer's time, divided by ours")
    return figure


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the plot is written beside this file")
    path = parser.parse_args().results
    draw(json.loads(path.read_bytes())).savefig(path.with_suffix(".png"), dpi=100)
