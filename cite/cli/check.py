"""`cite check`."""

import json
import logging
from argparse import Namespace
from datetime import timedelta
from pathlib import Path
from typing import Any

from cite.drawing import check_picture_path
from cite.errors import CiteError, in_bytes
from cite.pipeline.index import open_index
from cite.reports.check import FAULTS, check_dataset, estimate_cache
from cite.storage import digest
from cite.training.config import compose, name_or_root
from cite.training.experiment import experiment_from

log = logging.getLogger(__name__)

SHOWN = 5


def run(options: Namespace) -> None:
    if options.out:
        check_picture_path(options.out)
    named, overrides = _split(options.words)
    experiment = experiment_from(compose("train", overrides, {"dataset": named}))
    dataset, cache = experiment.dataset, experiment.cache
    index = open_index(dataset, cache)
    name = f"{dataset.name}-{digest(dataset.root.absolute())[:8]}.png"
    sheet = options.out or cache.group("sheets", {}) / name
    if not options.out:
        sheet.unlink(missing_ok=True)
    report = check_dataset(dataset, index, sheet) | {"cache": None}
    if dataset.has_photos and index.splits and not options.no_estimate:
        try:
            report["cache"] = estimate_cache(dataset, index, experiment.source, experiment.storage)
        except CiteError as error:
            log.warning(f"No cache estimate: {error}")
    print(json.dumps(report, indent=2) if options.json else describe(report))


def _split(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """[DATASET] ROOT, which Hydra's grammar could break, and the overrides."""
    overrides = [word for word in words if "=" in word and not Path(word).exists()]
    match [word for word in words if word not in overrides]:
        case [name, root]:
            return {"name": name, "root": root}, overrides
        case [word]:
            return name_or_root(word), overrides
        case []:
            return {}, overrides
    raise CiteError("Give one folder, as in: cite check [DATASET] ROOT [KEY=VALUE ...]")


def describe(report: dict[str, Any]) -> str:
    lines = [f"{'Split':<7}{'Photos':>10}{'Published':>11}{'Phrases':>12}{'Published':>11}"]
    for name, split in report["splits"].items():
        known = {what: f"{count:,}" for what, count in split["published"].items()}
        lines.append(
            f"{name:<7}{split['images']:>10,}{known.get('images', '-'):>11}"
            f"{split['phrases']:>12,}{known.get('phrases', '-'):>11}"
        )
    lines += ["", *(f"Annotations: {count:,} {note}" for note, count in report["notes"].items())]
    faults = []
    for name, split in report["splits"].items():
        for kind in filter(split.get, FAULTS):
            faults.append(f"{name}: {split[kind]:,} {kind.replace('_', ' ')}")
            faults += [f"  {example}" for example in split["examples"][kind][:SHOWN]]
    if report["shared_images"]:
        faults.append(
            f"{report['shared_images']:,} photos are in several splits, and will not be trained on"
        )
        for ids in report["shared_examples"][:SHOWN]:
            faults.append("  " + " = ".join(f"{photo} ({split})" for split, photo in ids.items()))
    empty = [name for name, split in report["splits"].items() if not split["phrases"]]
    faults += [f"{name}: no phrases" for name in empty]
    if not report["splits"]:
        faults.append("The labels list no photo.")
    lines += faults or ["No faults found."]
    if cache := report["cache"]:
        lines.append(
            f"Encoding {cache['images']:,} photos will take about {in_bytes(cache['bytes'])} "
            f"and {timedelta(seconds=round(cache['seconds']))} (h:mm:ss) here."
        )
    if report["sheet"]:
        lines.append(f"Look at the sample boxes: {report['sheet']}")
    return "\n".join(lines)
