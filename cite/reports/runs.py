"""Read the finished runs under a folder, and group those that differ only in their seed."""

import csv
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cite.datasets.files import expecting, read_json
from cite.errors import CiteError
from cite.folders import walk
from cite.grounding.run_folder import LOGS, METRICS, MODEL, PREDICTIONS, SETTINGS, read_settings

# The settings that have a column, and a curve, of their own.
AXES = {"model.K": "K", "model.M": "M", "proposals.count": "Proposals"}
# These make a system's name.
NAMING = ("assign.name", "assign.penalty", "assign.hard", "assign.soft", "model.layout")
DATA = "data"  # a digest of train and val, since one folder's name may have held several sets
ASSIGNMENT_NAMES = {"kmeans": "k-means", "coarse": "coarse categories"}


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]  # by dotted key; empty for the output of evaluate.py
    metrics: dict[str, Any]

    def predictions(self) -> Iterator[dict[str, Any]]:
        with expecting(self.folder / PREDICTIONS), (self.folder / PREDICTIONS).open("rb") as file:
            yield from map(json.loads, file)

    def curves(self) -> dict[str, dict[int, float]]:
        """Each logged value by epoch. Where a continued run repeats an epoch, the later counts."""
        logs = self.folder.glob(f"{LOGS}/version_*/metrics.csv")
        curves: dict[str, dict[int, float]] = defaultdict(dict)
        for path in sorted(logs, key=lambda path: (len(path.parent.name), path.parent.name)):
            with path.open(newline="") as file:
                for row in csv.DictReader(file):
                    for name in ("train/loss", "val/accuracy", "val/ap"):
                        if row.get(name) and row.get("epoch"):
                            curves[name][int(row["epoch"]) + 1] = float(row[name])
        return curves


@dataclass
class Variant:
    runs: list[Run]
    notable: str = ""  # the other settings in which it departs from most of the sweep

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @cached_property
    def system(self) -> str:
        return system_name(self.settings) if self.settings else self.runs[0].folder.name

    @property
    def label(self) -> str:
        return self.label_without("")

    def label_without(self, axis: str) -> str:
        keys = [key for key in AXES if key in self.settings and key != axis]
        sizes = (f"{AXES[key]} {self.settings[key]}" for key in keys)
        return ", ".join(filter(None, [self.system, *sizes, self.notable]))

    def values(self, read: Callable[[dict[str, Any]], float | None]) -> list[float]:
        """A figure from each seed's metrics, where it has one."""
        return [value for run in self.runs if (value := read(run.metrics)) is not None]


def system_name(settings: dict[str, Any]) -> str:
    layout, assign = settings.get("model.layout", "conditional"), settings["assign.name"]
    assignment = ASSIGNMENT_NAMES.get(assign, assign)
    if layout in ("wider", "deeper"):
        return f"Similarity Network, {layout}"
    if settings["model.name"] == "similarity" and settings["model.K"] == 1:
        return "Similarity Network"
    details = {
        "soft": settings.get("assign.soft"),
        "hard": settings.get("assign.hard"),
        "entropy": settings.get("assign.penalty") == "entropy",
    }
    family = "Separate networks" if layout == "separate" else "CITE"
    return ", ".join([family, assignment, *(name for name, used in details.items() if used)])


def find_runs(folder: Path) -> tuple[list[Run], list[Path]]:
    """The finished runs, and the folders of unfinished ones."""
    if not folder.is_dir():
        raise CiteError(f"{folder} is not a folder. Give a run's or a sweep's.")
    held: dict[str, list[Path]] = {PREDICTIONS: [], SETTINGS: []}
    for name, entry in walk(folder):
        if entry.name in held:
            held[entry.name].append((folder / name).parent)
    finished = sorted(path for path in held[PREDICTIONS] if (path / METRICS).exists())
    started = {path for path in held[SETTINGS] if (path / LOGS).is_dir()}
    if not finished:
        raise CiteError(f"{folder} holds no finished run: there is no {METRICS} in or under it.")
    return [_read_run(path) for path in finished], sorted(started - set(finished))


def _read_run(folder: Path) -> Run:
    settings = read_settings(folder) if (folder / SETTINGS).exists() else {}
    # These only feed other settings.
    settings = {key: value for key, value in settings.items() if not key.startswith("paper.")}
    if settings and (folder / MODEL).is_dir():
        # What was built, which `assign=coarse` and `init_from` decide for themselves.
        path = folder / MODEL / "config.json"
        with expecting(path):
            config = read_json(path)
            for group, built in {
                "model": config["network"],
                "assign": config["assignment"],
            }.items():
                settings |= {f"{group}.{key}": value for key, value in built.items()}
            if data := config["training"].get("data"):
                settings[DATA] = data[:6]
    metrics = read_json(folder / METRICS)
    with expecting(folder / METRICS):
        for key in ("split", "accuracy", "phrases", "by_category"):
            metrics[key]
    return Run(folder, settings, metrics)


def identity(settings: dict[str, Any], *ignored: str) -> str:
    """The same for runs that differ only in their seed, and in the `ignored` settings."""
    kept = {k: v for k, v in settings.items() if k not in ("seed", "assign.seed", *ignored)}
    return json.dumps(kept, sort_keys=True, default=str)


def group_variants(runs: list[Run]) -> list[Variant]:
    grouped: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        grouped[identity(run.settings) if run.settings else run.folder].append(run)
    variants = [Variant(runs) for runs in grouped.values()]

    shown = {*AXES, *NAMING, "seed", "assign.seed"}
    if len({identity(variant.settings, DATA) for variant in variants}) == len(variants):
        shown.add(DATA)  # the settings tell them all apart
    seen: dict[str, Counter[str]] = defaultdict(Counter)
    for variant in variants:
        for key, value in variant.settings.items():
            seen[key][str(value)] += 1
    for variant in variants:
        notable = [
            f"{key}={value}"
            for key, value in variant.settings.items()
            if key not in shown and not _is_usual(str(value), seen[key])
        ]
        variant.notable = " ".join(notable)
    return sorted(variants, key=_order)


def _is_usual(value: str, counts: Counter[str]) -> bool:
    """Whether more variants have this value than have any other."""
    return all(counts[value] > count for other, count in counts.items() if other != value)


def _order(variant: Variant) -> tuple:
    family = ("Sim", "Sep", "CIT")
    rank = family.index(variant.system[:3]) if variant.system[:3] in family else len(family)
    sizes = [variant.settings.get(key, 0) for key in AXES]
    return rank, variant.system, variant.notable, sizes
