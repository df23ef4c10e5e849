"""Draws the results of `gpm-fast bench --json`: the speed-up over each row's fastest peer."""

import json
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def speed_ups(results: dict[str, Any]) -> dict[str, float]:
    """Return each workload's ratio to its fastest peer. Our own `project_` is not a peer."""
    return {
        row["workload"]: min(peers) / row["seconds"]
        for row in results["rows"]
        if (peers := [time for name, time in row["peer_seconds"].items() if name != "project_"])
    }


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
