"""The report's tables, as plain values. Shares are fractions here, and percentages on the page."""

import csv
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from cite.reports.runs import AXES, Run, Variant, identity
from cite.storage import replacing
from cite.words import normalise

FREQUENT_PHRASES = 20
TOP_PHRASES = 10
ALL = "(all)"
FIGURES = ("accuracy", "AP")  # which keep their columns, whatever they are
ARTICLES = ("a", "an", "the")

Row = dict[str, Any]


class Table(NamedTuple):
    name: str
    rows: list[Row]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    def for_page(self) -> tuple[Table, Row]:
        """Without the columns that are the same in every row; and those, unless they are empty."""
        same = {
            column: self.rows[0].get(column)
            for column in self.columns[1:]
            if len({row.get(column) for row in self.rows}) == 1
        }
        varied = [
            c for c in self.columns if c not in same or (c in FIGURES and same[c] is not None)
        ]
        rest = {
            c: value for c, value in same.items() if c not in varied and value not in (None, "")
        }
        return Table(self.name, [{c: row.get(c) for c in varied} for row in self.rows]), rest

    def write(self, folder: Path) -> None:
        with (
            replacing(folder / f"{self.name}.csv") as partial,
            partial.open("w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.writer(file)
            columns = self.columns
            writer.writerow(columns)
            writer.writerows([_inert(row.get(key)) for key in columns] for row in self.rows)


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    runs = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if runs else cell


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _accuracy(variant: Variant) -> Row:
    found = variant.values(lambda metrics: metrics["accuracy"])
    deviation = stdev(found) if len(found) > 1 else None
    figures = {"accuracy": fmean(found), "deviation": deviation, "seeds": len(found)}
    return figures | {"split": variant.runs[0].metrics["split"]}


def systems(variants: list[Variant]) -> Table:
    def scoring_ms(metrics: Row) -> float | None:
        seconds = metrics.get("scoring_seconds")
        return seconds and 1000 * seconds / metrics["phrases"]

    rows = [
        {
            "system": variant.system,
            **{name: variant.settings.get(key) for key, name in AXES.items()},
            **_accuracy(variant),
            "AP": _mean(variant.values(lambda metrics: metrics.get("ap"))),
            "other settings": variant.notable,
            "val accuracy": _mean(variant.values(lambda metrics: metrics.get("val_accuracy"))),
            "val AP": _mean(variant.values(lambda metrics: metrics.get("val_ap"))),
            "oracle recall": _mean(variant.values(lambda metrics: metrics.get("oracle_recall"))),
            "parameters": variant.runs[0].metrics.get("parameters"),
            "scoring ms a phrase": _mean(variant.values(scoring_ms)),
        }
        for variant in variants
    ]
    return Table("systems", rows)


def best_on_val(systems: Table) -> Row | None:
    """Of several rows, if all were judged by one measure."""
    for measure in ("val AP", "val accuracy"):
        if systems.rows[1:] and all(row[measure] is not None for row in systems.rows):
            return max(systems.rows, key=itemgetter(measure))
    return None


def each_run(variants: list[Variant], root: Path) -> Table:
    keys = ("accuracy", "val_accuracy", "split", "phrases", "epochs", "best_epoch")
    rows = [
        {"variant": variant.label, "seed": run.settings.get("seed")}
        | {key.replace("_", " "): run.metrics.get(key) for key in keys}
        | {"folder": str(run.folder.relative_to(root))}
        for variant in variants
        for run in variant.runs
    ]
    return Table("runs", rows)


def against(variants: list[Variant], key: str) -> Table:
    """A series for each group of variants that differ in this one setting alone."""
    series: dict[str, list[Variant]] = defaultdict(list)
    for variant in variants:
        if key in variant.settings:
            series[identity(variant.settings, key)].append(variant)
    rows = []
    for members in (members for members in series.values() if len(members) > 1):
        members.sort(key=lambda variant: variant.settings[key])
        label = members[-1].label_without(key)
        rows += [{"series": label, AXES[key]: v.settings[key], **_accuracy(v)} for v in members]
    return Table(f"accuracy_by_{AXES[key].lower()}", rows)


def by_category(variants: list[Variant]) -> Table:
    rows = []
    for variant in variants:
        shares: dict[str, list[float]] = defaultdict(list)
        for run in variant.runs:
            for category, figures in run.metrics["by_category"].items():
                shares[category].append(figures["accuracy"])
        rows += [
            {"variant": variant.label, "category": category, "accuracy": fmean(found)}
            for category, found in shares.items()
        ]
    return Table("accuracy_by_category", rows)


def learning(variants: list[Variant]) -> Table:
    rows = []
    for variant in variants:
        for run in variant.runs:
            curves = run.curves()
            rows += [
                {"variant": variant.label, "seed": run.settings.get("seed"), "epoch": epoch}
                | {"loss": loss, "val accuracy": curves["val/accuracy"].get(epoch)}
                | {"val AP": curves["val/ap"].get(epoch)}
                for epoch, loss in sorted(curves["train/loss"].items())
            ]
    return Table("learning_curves", rows)


class Details(NamedTuple):
    frequent: list[Row]
    weights: list[Row]  # the paper's Figure 3
    top_phrases: list[Row]  # its Table 5


def details(run: Run) -> Details:
    """In one pass over the predictions, which may be many."""
    asked: Counter[str] = Counter()
    hits: Counter[str] = Counter()
    weights_of: dict[str, list[float]] = {}
    by_category: dict[str, list[list[float]]] = defaultdict(list)
    for record in run.predictions():
        words = normalise(record["phrase"]).split()
        phrase = " ".join(words[1:] if len(words) > 1 and words[0] in ARTICLES else words)
        asked[phrase] += 1
        hits[phrase] += record["correct"]
        if len(weights := record.get("concept_weights", ())) > 1:
            weights_of.setdefault(phrase, weights)
            for category in (ALL, *set(record["categories"])):
                by_category[category].append(weights)

    frequent = [
        {"phrase": phrase, "count": count, "accuracy": hits[phrase] / count}
        for phrase, count in asked.most_common(FREQUENT_PHRASES)
    ]
    spread = [
        {"category": category, "embedding": number, "mean": column.mean(), "sd": column.std()}
        for category, rows in sorted(by_category.items())
        for number, column in enumerate(np.array(rows).T, start=1)
    ]
    # Fixed assignments give many phrases the same weight; the commonest then say the most.
    phrases = sorted(weights_of, key=lambda phrase: -asked[phrase])
    top = [
        {"embedding": number, "phrase": phrases[place], "weight": column[place]}
        for number, column in enumerate(np.array([weights_of[p] for p in phrases]).T, start=1)
        for place in np.argsort(-column, kind="stable")[:TOP_PHRASES]
        if column[place] > 0
    ]
    return Details(frequent, spread, top)
