"""Learning against KL: a curve for each method, and a point for each learning rate."""

from matplotlib.figure import Figure

from studies.store import Result


def draw(curves: dict[str, list[Result]], rows: dict[str, Result]) -> Figure:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    panel = figure.subplots()
    for title, curve in curves.items():
        points = {run["rate"]: (run["kl"], run["learnt"]) for run in curve}
        style = "o-" if title.startswith("GPM") else "s--"
        (line,) = panel.plot(*zip(*points.values(), strict=True), style, markersize=4, label=title)
        best = points[rows[title]["rate"]]
        panel.plot(*best, "o", markersize=11, fillstyle="none", color=line.get_color())
    panel.set(
        title="Validation text; the rate doubles from point to point, and a ring marks the best",
        xscale="log",
        xlabel="KL from the original model on general text, nats a token",
        ylabel="learnt: fall in loss on the new text, nats a token",
    )
    panel.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    return figure
