"""Each method's final accuracy, with both kinds of head."""

from matplotlib.figure import Figure

from studies.intents.run import MODES
from studies.store import Result


def draw(rows: dict[str, Result]) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    figure.suptitle("Banking77 after the last wave: each seed, and the mean")
    panels = figure.subplots(1, len(MODES), sharey=True, squeeze=False)[0]
    for panel, mode in zip(panels, MODES, strict=True):
        for name, row in reversed(rows.items()):
            accuracy, color = row[mode]["accuracy"], "C1" if name == "GPM" else "C0"
            panel.scatter(accuracy["seeds"], [name] * len(accuracy["seeds"]), c=color, alpha=0.5)
            panel.scatter([accuracy["mean"]], [name], c=color, marker="|", s=300)
        panel.set(title=mode, xlabel="test accuracy, %")
        panel.margins(y=0.1)
        panel.grid(alpha=0.3)
    return figure
