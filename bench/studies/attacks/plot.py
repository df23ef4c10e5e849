"""GPM's average precision against ε, with a line for each other method."""

from matplotlib.figure import Figure

from studies.store import Result


def draw(rows: dict[str, Result]) -> Figure:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    panel = figure.subplots()
    curve = {
        row["recipe"]["epsilon"] or float("inf"): row
        for row in rows.values()
        if row["recipe"]["method"] == "GPM"
    }
    epsilons = sorted(curve)
    means = [curve[epsilon]["precision"]["mean"] for epsilon in epsilons]
    panel.plot(means, "o-", color="C0", linewidth=2, label="GPM, recording the attacks", zorder=3)
    for place, epsilon in enumerate(epsilons):
        passes = curve[epsilon]["passes"]
        panel.scatter([place] * len(passes), passes, s=12, color="C0", alpha=0.35, linewidths=0)
    others = {title: row for title, row in rows.items() if row["recipe"]["method"] != "GPM"}
    ranked = sorted(others.items(), key=lambda item: -item[1]["precision"]["mean"])
    for index, (title, row) in enumerate(ranked, 1):
        style, note = (":", " (keeps rows)") if row["keeps_rows"] else ("--", "")
        panel.axhline(row["precision"]["mean"], ls=style, color=f"C{index}", label=title + note)
    panel.set_xticks(range(len(epsilons)), [f"{e:g}".replace("inf", "∞") for e in epsilons])
    panel.set(
        title="Network attacks in NSL-KDD after the last wave; a small dot is one run",
        xlabel="ε of GPM's recordings; a lower one adds more noise",
        ylabel="mean average precision on test rows",
    )
    panel.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    return figure
