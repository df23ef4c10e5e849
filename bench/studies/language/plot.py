"""Forgetting against learning: a curve for each method, a point for each learning rate."""

from matplotlib.figure import Figure

from studies.store import Result


def draw(curves: dict[str, list[Result]], best: dict[str, Result]) -> Figure:
    figure = Figure(figsize=(9, 5), layout="constrained")
    panel = figure.subplots()
    for name, curve in curves.items():
        learning, forgetting = (
            [result["test"][score] for result in curve] for score in ("learning", "forgetting")
        )
        style = "o-" if name.startswith("GPM") else "s--"
        (line,) = panel.plot(learning, forgetting, style, markersize=4, label=name)
        chosen = best[name]["test"]
        point = chosen["learning"], chosen["forgetting"]
        panel.plot(*point, "o", markersize=11, fillstyle="none", color=line.get_color())
    panel.set_yscale("symlog", linthresh=0.01)
    panel.set(
        title="Test loss; a ring marks the rate chosen on validation",
        xlabel="learning: fall in loss on the new texts, nats a token",
        ylabel="forgetting: rise in loss on the old texts",
    )
    panel.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    return figure
