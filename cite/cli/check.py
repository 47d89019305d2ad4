"""`cite check`."""

import json
import logging
from argparse import Namespace
from datetime import timedelta
from typing import Any

from cite.cli.config import compose, import_plugins
from cite.cli.experiment import experiment_from
from cite.errors import CiteError
from cite.features import Encoders
from cite.pipeline.index import open_index
from cite.reports.check import FAULTS, check_dataset, estimate_cache
from cite.storage import digest

log = logging.getLogger(__name__)

SHOWN = 5


def run(options: Namespace) -> None:
    values = compose([f"dataset={options.dataset}", *options.overrides])
    values["dataset"]["root"] = options.root  # not through Hydra, whose grammar a path may break
    import_plugins(values["plugins"])
    experiment = experiment_from(values)
    dataset, cache = experiment.dataset, experiment.cache
    index = open_index(dataset, cache)
    name = f"{dataset.name}-{digest(options.root.absolute())[:8]}.png"
    report = check_dataset(dataset, index, options.out or cache.group("sheets", {}) / name)
    report["cache"] = None
    if experiment.encoders and index.splits and not options.no_estimate:
        try:
            encoders = Encoders.build(experiment.encoders, experiment.device)
            report["cache"] = estimate_cache(dataset, index, encoders, experiment.storage)
        except CiteError as error:
            log.warning(f"No cache estimate: {error}")
    print(json.dumps(report, indent=2) if options.json else describe(report))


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
    lines += faults or ["No faults found."]
    if cache := report["cache"]:
        lines.append(
            f"Encoding {cache['images']:,} photos will take about {cache['bytes'] / 1e9:,.1f} GB "
            f"and {timedelta(seconds=round(cache['seconds']))} (h:mm:ss) here."
        )
    if report["sheet"]:
        lines.append(f"Look at the sample boxes: {report['sheet']}")
    return "\n".join(lines)
