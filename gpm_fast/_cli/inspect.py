"""Print the report of a memory file."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import fmean

from gpm_fast._cli import require
from gpm_fast._memory import file
from gpm_fast._memory.report import LayerReport, Report, make_report, stacks
from gpm_fast._utils import printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="or a checkpoint's folder")
    parser.add_argument("--full", action="store_true", help="print a row for each layer")
    parser.add_argument("--json", action="store_true", help="print it as JSON")
    parser.add_argument("--plot", action="store_true", help="draw the capacity by layer and task")
    parser.add_argument("--image", type=Path, help="where to draw it; default: FILE, as .png")


def run(arguments: Namespace) -> None:
    path = file.located(arguments.file)
    report = make_report(file.read(path), {}, bytes_on_disk=path.stat().st_size)
    if arguments.plot or arguments.image:
        image = arguments.image or path.with_suffix(".png")
        if image.exists() and image.samefile(path):
            raise ValueError(f"the plot would overwrite {image}")
        _plot(report, image)
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=1))
    else:
        print(report.table() if arguments.full else report)


def _percent_used(layer: LayerReport, task: int) -> float:
    """Return the percentage of a layer's directions that were in use after a task."""
    return 100 * max((t.k for t in layer.history if t.recording <= task), default=0) / layer.d


def _plot(report: Report, path: Path) -> None:
    require("matplotlib", "--plot", extra="plot")
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    layers = stacks(report.layers)
    figure = Figure(figsize=(9, min(300, 1.6 + 0.18 * len(layers))), layout="constrained")
    axes, before = figure.subplots(), [0.0] * len(layers)
    tasks = sorted({task.recording for layer in report.layers for task in layer.history})
    for index, task in enumerate(tasks):
        used = [fmean(_percent_used(layer, task) for layer in stack) for stack in layers.values()]
        added = [now - then for now, then in zip(used, before, strict=True)]
        colour = colormaps["viridis"](index / len(tasks))
        axes.barh(range(len(layers)), added, left=before, color=colour, label=f"task {task}")
        before = used
    axes.set_yticks(range(len(layers)), list(map(printable, layers)), size=8, parse_math=False)
    axes.set(xlim=(0, 100), ylim=(len(layers) - 0.5, -0.5), xlabel="directions used (%)")
    if tasks:
        figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=100)
