"""The report's figures. Each is drawn from one table's rows."""

from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from cite.reports.tables import Row

LONGEST_LABEL = 70


def grouped(rows: list[Row], key: str) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups


def _plain(text: str) -> str:
    """Matplotlib reads $...$ as mathematics, and leaves a label out if it starts with _."""
    return text[:LONGEST_LABEL].replace("$", r"\$").lstrip("_")


def _legend(figure: Figure, entries: int) -> None:
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-entries // 2))
    figure.legend(loc="outside lower center", ncols=min(2, entries), frameon=False, fontsize=8)


def accuracy_curve(rows: list[Row], axis: str) -> Figure:
    figure = Figure((7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    series = grouped(rows, "series")
    for label, points in series.items():
        accuracy, spread = (
            [100 * (point[key] or 0) for point in points] for key in ("accuracy", "deviation")
        )
        sizes = [point[axis] for point in points]
        axes.errorbar(sizes, accuracy, spread, marker="o", capsize=3, label=_plain(label))
    ticks = sorted({row[axis] for row in rows})
    axes.set(xscale="log", xlabel=axis, ylabel="Accuracy (%)")
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)
    _legend(figure, len(series))
    return figure


def learning_curves(rows: list[Row]) -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    losses, accuracies = figure.subplots(1, 2)
    variants = grouped(rows, "variant")
    for number, (label, of_variant) in enumerate(variants.items()):
        style: dict[str, Any] = {
            "color": colormaps["tab10"](number % 10),
            "linestyle": ("-", "--", ":", "-.")[number // 10 % 4],
            "marker": ".",
            "linewidth": 1,
        }
        for place, points in enumerate(grouped(of_variant, "seed").values()):
            epochs = [point["epoch"] for point in points]
            shares = np.array([point["val accuracy"] for point in points], float)
            shown = None if place else _plain(label)
            losses.plot(epochs, [point["loss"] for point in points], label=shown, **style)
            accuracies.plot(epochs, 100 * shares, **style)
    for axes, name in ((losses, "Training loss"), (accuracies, "Val accuracy (%)")):
        axes.set(xlabel="Epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    _legend(figure, len(variants))
    return figure


def concept_weights(rows: list[Row]) -> Figure:
    categories = grouped(rows, "category")
    concepts = len(rows) // len(categories)
    size = (min(16, 4 + 1.1 * concepts), min(40, 1.3 + 0.3 * len(categories)))
    figure = Figure(size, layout="constrained")
    titles = {"mean": "Mean weight", "sd": "Standard deviation"}
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        values = np.array([[row[key] for row in found] for found in categories.values()])
        top = max(values.max(), 0.01)
        axes.imshow(values, cmap="Blues", vmin=0, vmax=top, aspect="auto")
        axes.set_xticks(range(concepts), range(1, concepts + 1))
        axes.set_yticks(range(len(categories)), map(_plain, categories))
        axes.set(title=title, xlabel="Embedding")
        for (y, x), value in np.ndenumerate(values) if values.size <= 200 else ():
            colour = "white" if value > 0.6 * top else "black"
            axes.text(x, y, f"{value:.2f}", ha="center", va="center", color=colour, fontsize=7)
    return figure
