"""`cite bench`."""

import json
import logging
from argparse import Namespace
from typing import Any

from cite.cli.match import matcher_from
from cite.errors import CiteError
from cite.matching import benchmarks
from cite.matching.evaluation import BASELINE, covered, evaluate_choices, evaluate_retrieval
from cite.matching.fetch import fetch_photos
from cite.matching.matcher import find_method
from cite.matching.methods import Method

log = logging.getLogger(__name__)

OPTIONS_OF = {
    "fetch": ("svo",),
    "allow_private": ("svo",),
    "given_triplets": ("comvg", "svo"),
    "split": ("flickr30k", "coco"),
    "paper": ("flickr30k", "coco"),
}
OVERLAPS = {
    "comvg": "ComVG's photos are from Visual Genome, which is in OWL-ViT's training data.",
    "flickr30k": "The default decomposer and the bundled models learned from the Entities train "
    "split, which has 944 of the 1,000 usual retrieval test photos and none of its own test ones.",
}


def run(options: Namespace) -> None:
    for name, allowed in OPTIONS_OF.items():
        if getattr(options, name) and options.benchmark not in allowed:
            raise CiteError(f"--{name.replace('_', '-')} is for {' and '.join(allowed)}.")
    names = [BASELINE, *map(str.strip, options.methods.split(","))]
    methods = {name: find_method(name) for name in names}
    if options.benchmark in ("comvg", "svo"):
        result = _choices(options, methods)
    else:
        read = benchmarks.read_coco if options.benchmark == "coco" else benchmarks.read_flickr30k
        benchmark = read(options.root, options.images, options.split)
        if options.paper:
            benchmark = benchmark.as_in_the_paper(options.seed)
        result = evaluate_retrieval(matcher_from(options), benchmark, methods)
    result["overlap"] = OVERLAPS.get(options.benchmark)
    print(json.dumps(result, indent=2) if options.json else describe(result))


def _choices(options: Namespace, methods: dict[str, Method]) -> dict[str, Any]:
    read = benchmarks.read_svo if options.benchmark == "svo" else benchmarks.read_comvg
    choices = read(options.root, options.images)
    rows, extra = choices.rows, {}
    if not rows:
        raise CiteError(f"The benchmark's file in {options.root} has no rows.")
    if options.fetch:
        extra["fetch"] = outcomes = fetch_photos(choices.urls, options.allow_private)
        log.info("Photos: " + ", ".join(f"{count:,} {what}" for what, count in outcomes.items()))
    if options.benchmark == "svo":
        if not (rows := covered(rows)):
            raise CiteError(
                f"No row has both its photos in {choices.rows[0].right.parent}. "
                "--fetch downloads them, and --images names another folder."
            )
        extra["coverage"] = {"rows": len(rows), "of": len(choices.rows)}
    return evaluate_choices(matcher_from(options), rows, methods, options.given_triplets) | extra


def describe(result: dict[str, Any]) -> str:
    lines: list[str] = []
    for name, figures in result["methods"].items():
        if "by_kind" in figures:
            shares = {kind.title(): row["accuracy"] for kind, row in figures["by_kind"].items()}
            shares["All"] = figures["accuracy"]
        else:
            shares = {f"R@{rank}": figures["recall_at"][rank] for rank in ("5", "1")}
        if not lines:
            titles = "".join(f"{title:>9}" for title in shares)
            lines.append(f"{'':<16}{titles}   95% interval   Gain over {BASELINE}")
        low, high = (100 * bound for bound in figures["ci95"])
        line = f"{name:<16}{''.join(f'{share:>9.1%}' for share in shares.values())}"
        line += f"  {low:>5.1f} to {high:<5.1f}"
        if name != BASELINE:
            low, high = (100 * bound for bound in figures["gain_ci95"])
            line += f"  {100 * figures['gain']:+.1f} ({low:+.1f} to {high:+.1f})"
        lines.append(line)
    lines.append(f"{result['rows']:,} rows in {result['images']:,} photos")
    if coverage := result.get("coverage"):
        share = coverage["rows"] / coverage["of"]
        lines.append(f"Coverage: {share:.1%} of the file's {coverage['of']:,} rows")
    if result["entities"]:
        lines.append(f"Entities not found: {result['entities_not_found'] / result['entities']:.1%}")
    if unreadable := result["unreadable_images"]:
        lines.append(f"Unreadable photos, whose rows count as wrong: {len(unreadable):,}")
    return "\n".join(filter(None, [*lines, result["overlap"]]))
