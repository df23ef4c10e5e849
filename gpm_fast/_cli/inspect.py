"""Print the report of a memory file."""

import json
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from gpm_fast._training import file
from gpm_fast._training.report import Report, make_report


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    parser.add_argument("--plot", action="store_true", help="draw the capacity by layer and task")
    parser.add_argument("--image", type=Path, help="where to draw it; default: FILE, as .png")


def run(arguments: Namespace) -> None:
    report = make_report(file.read(arguments.file), {})
    if arguments.plot or arguments.image:
        image = arguments.image or arguments.file.with_suffix(".png")
        if image.exists() and image.samefile(arguments.file):
            raise ValueError(f"the plot would overwrite {image}")
        _plot(report, image)
    print(json.dumps(report.to_dict(), indent=1) if arguments.json else report)


def _plot(report: Report, path: Path) -> None:
    if find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: install it, or this package's plot extra")
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    layers = report.layers
    figure = Figure(figsize=(9, min(300, 1.6 + 0.18 * len(layers))), layout="constrained")
    axes, before = figure.subplots(), [0.0] * len(layers)
    tasks = sorted({task.recording for layer in layers for task in layer.history})
    for index, task in enumerate(tasks):
        used = [
            max((100 * t.k / layer.d for t in layer.history if t.recording <= task), default=0)
            for layer in layers
        ]
        added = [now - then for now, then in zip(used, before, strict=True)]
        colour = colormaps["viridis"](index / len(tasks))
        axes.barh(range(len(layers)), added, left=before, color=colour, label=f"task {task}")
        before = used
    axes.set_yticks(range(len(layers)), [layer.name for layer in layers], size=8, parse_math=False)
    axes.set(xlim=(0, 100), ylim=(len(layers) - 0.5, -0.5), xlabel="directions used (%)")
    if tasks:
        figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=100)
