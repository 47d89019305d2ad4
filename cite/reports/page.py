"""Write the report of a run or a sweep: one HTML page, with PNG and CSV files beside it."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from cite.drawing import tiles_of
from cite.errors import CiteError
from cite.grounding.run_folder import EXAMPLES
from cite.images import read_photo
from cite.reports import plots, tables
from cite.reports.runs import AXES, Variant, find_runs, group_variants
from cite.reports.tables import Table
from cite.storage import replacing

REPORT, PAGE = "report", "index.html"
WRITTEN = ".written"  # lists the report's files, so that the next replaces those and no others


class Writer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names: list[str] = []

    def table(self, table: Table) -> Table:
        if table.rows:
            self.names.append(f"{table.name}.csv")
            table.write(self.folder)
        return table

    def file(self, name: str, contents: bytes) -> None:
        self.names.append(name)
        with replacing(self.folder / name) as partial:
            partial.write_bytes(contents)

    def figure(self, name: str, figure: Figure) -> str:
        """Returns the picture as the page holds it."""
        buffer = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):  # of glyphs that the fonts lack
            figure.savefig(buffer, format="png", dpi=180)
        self.file(f"{name}.png", buffer.getvalue())
        return _inline(buffer.getvalue(), "png")


def write_report(root: Path) -> tuple[Path, Table, list[Variant]]:
    """Returns the page, and its main table, and the variant of each of that table's rows."""
    runs, unfinished = find_runs(root)
    variants = group_variants(runs)
    out = Writer(root / REPORT)
    earlier = _earlier_files(out.folder)
    try:
        summary = out.table(tables.systems(variants))
        best = tables.best_on_val(summary) if _same_data(variants) else None
        with plots.with_fonts():
            pictures = _curves(variants, out) | {"details": _details(variants, out)}
        content = {
            "title": root.resolve().name,
            "unfinished": [path.relative_to(root) for path in unfinished],
            "baselines": runs[0].metrics.get("baselines", {}) if _same_data(variants) else {},
            "systems": summary,
            "runs": out.table(tables.each_run(variants, root)),
            "categories": plots.grouped(out.table(tables.by_category(variants)).rows, "variant"),
            "best": best and summary.rows.index(best),
            **pictures,
        }
        templates = Environment(
            loader=PackageLoader("cite.reports", ""), autoescape=True, undefined=StrictUndefined
        )
        out.file(PAGE, templates.get_template("page.html").render(content).encode(errors="replace"))
        for name in earlier - set(out.names):
            (out.folder / name).unlink()
    finally:
        out.file(WRITTEN, "\n".join(earlier.union(out.names)).encode())
    return out.folder / PAGE, summary, variants


def _earlier_files(folder: Path) -> set[str]:
    present = {path.name for path in folder.glob("[!.]*")}
    if present and not (folder / WRITTEN).exists():
        raise CiteError(f"{folder} holds files that are not a report's. Move them away first.")
    return present & set((folder / WRITTEN).read_text().split("\n")) if present else set()


def _same_data(variants: list[Variant]) -> bool:
    found = {
        variant.runs[0].metrics.get("baselines", {}).get("whole_photo") for variant in variants
    }
    return len(found) == 1


def _curves(variants: list[Variant], out: Writer) -> dict[str, Any]:
    curves = {}
    for key, axis in AXES.items():
        if (table := out.table(tables.against(variants, key))).rows:
            curves[axis] = out.figure(table.name, plots.accuracy_curve(table.rows, axis))
    table = out.table(tables.learning(variants))
    learning = out.figure(table.name, plots.learning_curves(table.rows)) if table.rows else None
    return {"curves": curves, "learning": learning}


def _details(variants: list[Variant], out: Writer) -> list[dict[str, Any]]:
    """Of each variant's best run on val: embeddings do not correspond between seeds."""
    sections = []
    collected: dict[str, list[tables.Row]] = {}
    for number, variant in enumerate(variants, start=1):
        run = max(variant.runs, key=lambda run: run.metrics.get("val_accuracy") or 0)
        found = tables.details(run)
        names = ("frequent_phrases", "concept_weights", "top_phrases")
        for name, rows in zip(names, found, strict=True):
            collected.setdefault(name, []).extend({"variant": variant.label} | row for row in rows)
        section = {
            "label": variant.label,
            "seed": run.settings.get("seed"),
            "departures": run.metrics.get("departures", []),
            "frequent": Table("", found.frequent),
            "top_phrases": plots.grouped(found.top_phrases, "embedding"),
            "weights": None,
            "gallery": [],
        }
        if found.weights:
            figure = plots.concept_weights(found.weights)
            section["weights"] = out.figure(f"concept_weights_{number}", figure)
        if (run.folder / EXAMPLES).exists():
            section["gallery"] = list(map(_as_jpeg, tiles_of(read_photo(run.folder / EXAMPLES))))
        sections.append(section)
    for name, rows in collected.items():
        out.table(Table(name, rows))
    return sections


def _as_jpeg(picture: Image.Image) -> str:
    picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return _inline(buffer.getvalue(), "jpeg")


def _inline(contents: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(contents).decode()}"
