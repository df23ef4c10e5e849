"""Accuracy and used capacity against each layer's threshold."""

from matplotlib.figure import Figure

from studies.mnist.run import LAYERS
from studies.store import Result


def draw(sweeps: dict[str, list[Result]]) -> Figure:
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    figure.suptitle("Permuted MNIST, validation images: one layer's threshold at a time")
    axes = figure.subplots(2, len(LAYERS), sharex="col", squeeze=False)
    for column, layer in enumerate(LAYERS):
        trials, (accuracy, capacity) = sweeps[layer], axes[:, column]
        thresholds = [trial["thresholds"][column] for trial in trials]
        accuracy.plot(thresholds, [t["when_learnt"] for t in trials], "o--", color="gray")
        accuracy.plot(thresholds, [t["accuracy"] for t in trials], "o-", color="black")
        for index in range(len(LAYERS)):
            capacity.plot(thresholds, [100 * trial["used"][index] for trial in trials], "o-")
        capacity.set_xticks(thresholds, list(map(str, thresholds)))
        capacity.set(xlabel=f"threshold: {layer}", ylim=(0, 105))
    for panel in axes.flat:
        panel.grid(alpha=0.3)
    axes[0, 0].set_ylabel("mean accuracy, %")
    axes[0, 0].legend(["each task when just learnt", "after the last task"])
    axes[1, 0].set_ylabel("directions used at the end, %")
    axes[1, 0].legend(LAYERS)
    return figure
