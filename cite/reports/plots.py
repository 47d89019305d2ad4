"""The report's figures. Each is drawn from one table's rows."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.ticker import MaxNLocator, NullLocator

from cite.fonts import CJK, font_file
from cite.reports.tables import Row

LONGEST_LABEL = 70
WIDTH = 4.2  # inches: legible on a phone, and two or three fit side by side on a desk


@contextmanager
def with_fonts() -> Iterator[None]:
    fontManager.addfont(path := font_file(CJK))
    with rc_context({"font.family": ["DejaVu Sans", FontProperties(fname=path).get_name()]}):
        yield


def grouped(rows: list[Row], key: str) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups


def _plain(text: str) -> str:
    """Matplotlib reads $...$ as mathematics, and leaves a label out if it starts with _."""
    return text[:LONGEST_LABEL].replace("$", r"\$").lstrip("_")


def _legend(figure: Figure) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    labels = [fill(label, 48) for label in labels]
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.2 * lines)
    figure.legend(handles, labels, loc="outside lower center", frameon=False, fontsize=9)


def accuracy_curve(rows: list[Row], axis: str) -> Figure:
    figure = Figure((WIDTH, 3), layout="constrained")
    axes = figure.subplots()
    series = grouped(rows, "series")
    for label, points in series.items():
        accuracy, spread = (
            [100 * (point[key] or 0) for point in points] for key in ("accuracy", "deviation")
        )
        sizes = [point[axis] for point in points]
        axes.errorbar(sizes, accuracy, spread, marker="o", capsize=3, label=_plain(label))
    splits = " or ".join(grouped(rows, "split"))
    ticks = sorted({row[axis] for row in rows})
    axes.set(xscale="log", xlabel=axis, ylabel=f"{splits.capitalize()} accuracy (%)")
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)
    _legend(figure)
    return figure


def learning_curves(rows: list[Row]) -> Figure:
    figure = Figure((WIDTH, 5), layout="constrained")
    losses, accuracies = figure.subplots(2, 1, sharex=True)
    measure = "val AP" if any(row.get("val AP") is not None for row in rows) else "val accuracy"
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
            shares = np.array([point.get(measure) for point in points], float)
            shown = None if place else _plain(label)
            losses.plot(epochs, [point["loss"] for point in points], label=shown, **style)
            accuracies.plot(epochs, 100 * shares, **style)
    for axes, name in ((losses, "Training loss"), (accuracies, f"V{measure[1:]} (%)")):
        axes.set(ylabel=name)
        axes.grid(alpha=0.3)
    accuracies.set(xlabel="Epoch", xlim=(0.5, max(row["epoch"] for row in rows) + 0.5))
    accuracies.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _legend(figure)
    return figure


def concept_weights(rows: list[Row]) -> Figure:
    categories = grouped(rows, "category")
    concepts = len(rows) // len(categories)
    size = (max(WIDTH, min(10, 1.8 + 0.45 * concepts)), min(60, 1.8 + 0.5 * len(categories)))
    figure = Figure(size, layout="constrained")
    titles = {"mean": "Mean weight", "sd": "Standard deviation"}
    for axes, (key, title) in zip(figure.subplots(2, 1), titles.items(), strict=True):
        values = np.array([[row[key] for row in found] for found in categories.values()])
        top = max(values.max(), 0.01)
        axes.imshow(values, cmap="Blues", vmin=0, vmax=top, aspect="auto")
        axes.set_xticks(range(concepts), range(1, concepts + 1))
        axes.set_yticks(range(len(categories)), (_plain(name[:24]) for name in categories))
        axes.set(title=title, xlabel="Embedding")
        for (y, x), value in np.ndenumerate(values) if values.size <= 200 else ():
            colour = "white" if value > 0.6 * top else "black"
            axes.text(x, y, f"{value:.2f}", ha="center", va="center", color=colour, fontsize=9)
    return figure
