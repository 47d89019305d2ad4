"""The `cite` command. Each subcommand's module is imported only when it runs."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from cite.cli.console import command
from cite.compiled import preload_detector

CHECKPOINT = "a model folder or hub id, also of a bare detector (default: the bundled model)"
DEVICES = "auto, cpu, cuda or cuda:N"
PRECISIONS = ("auto", "float32", "bfloat16", "int8")
LISTS = {"ground": "phrases", "detect": "phrases", "check": "words", "cache": "keys"}
LABEL_FORMATS = ("coco", "yolo", "voc", "csv")
METHODS = "default, global, gclip, gclip-enclosing, gclip-triplets, comclip-softmax, comclip-sum"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cite", description="Find phrases in photos. To train, see cite-train --help."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument("--json", action="store_true", help="print JSON alone")
        return subparser

    ground = add("ground", "find the box that each phrase means, in a photo or a folder")
    detect = add("detect", "find and count every instance, in a photo or a folder")
    for subparser in (ground, detect):
        _add_photo_options(subparser)
    ground.add_argument("--caption", metavar="TEXT", help="the sentence that the phrases come from")
    ground.add_argument(
        "--top", type=int, default=1, metavar="N", help="boxes for each phrase (default: 1)"
    )
    detect.epilog = "Without a phrase, a model that was trained on classes detects those."
    detect.add_argument(
        "--threshold", type=float, metavar="T", help="the least score (default: the model's own)"
    )
    detect.add_argument("--labels", type=Path, metavar="DIR", help="write a new labelled folder")
    detect.add_argument("--format", choices=LABEL_FORMATS, help="of --labels (default: coco)")

    match = add("match", "score how well a photo and a caption agree")
    match.add_argument("image", type=Path, metavar="IMAGE")
    match.add_argument("caption", metavar="CAPTION")
    match.add_argument(
        "--out", type=Path, metavar="PICTURE", help="draw each entity's box and weight"
    )

    search = add("search", "rank a folder's photos against a caption")
    search.add_argument("folder", type=Path, metavar="FOLDER")
    search.add_argument("caption", metavar="CAPTION")
    search.add_argument("--top", type=int, default=10, metavar="N", help="(default: 10)")
    search.add_argument(
        "--rerank", type=int, metavar="N", help="photos to re-rank (default: 10, or all of --top)"
    )
    for subparser in (match, search):
        subparser.add_argument("--method", default="default", help=METHODS)
        subparser.add_argument(
            "--triplet", action="append", metavar="S,V,O", help="in place of the decomposer"
        )

    bench = add("bench", "compare the matching methods on a benchmark")
    bench.add_argument("benchmark", choices=("comvg", "svo", "flickr30k", "coco"))
    bench.add_argument("root", type=Path, metavar="ROOT")
    bench.add_argument("--images", type=Path, metavar="DIR", help="the photos, if elsewhere")
    bench.add_argument("--methods", default="gclip,default", help=f"with commas: {METHODS}")
    bench.add_argument("--split", help="for retrieval (default: test, and val for coco)")
    bench.add_argument("--seed", type=int, default=0, help="for --paper")
    for flag, summary in {
        "--paper": "retrieve among 1,000 photos, with one caption each",
        "--given-triplets": "use the file's true triplets in place of the decomposer",
        "--fetch": "download SVO-Probes' photos from the addresses in its file",
        "--allow-private": "let those addresses be on your own machine or network",
    }.items():
        bench.add_argument(flag, action="store_true", help=summary)
    for subparser in (match, search, bench):
        _add_matcher_options(subparser)

    check = add("check", "count a data set and find its faults, before any long work")
    check.usage = "%(prog)s [DATASET] ROOT [KEY=VALUE ...] [options]"
    check.add_argument(
        "words",
        nargs="+",
        metavar="ROOT",
        help="the folder; before it, its format if that is not recognised, such as coco or table; "
        "after it, settings as for train.py",
    )
    check.add_argument(
        "--out",
        type=Path,
        metavar="PICTURE",
        help="the sheet of sample boxes (default: in the cache)",
    )
    check.add_argument(
        "--no-estimate",
        action="store_true",
        help="skip the cache estimate, which loads the encoders",
    )

    report = add("report", "write the tables and plots of a run or a sweep into its folder")
    report.add_argument("folder", type=Path, metavar="RUN_OR_SWEEP")

    summary = "try a model on a local web page"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--checkpoint", metavar="DIR", help=CHECKPOINT)
    demo.add_argument("--port", type=int, help="(default: the first free one from 7860)")
    demo.add_argument("--device", default="auto", help=DEVICES)

    export = add("export", "write a model that works offline, or predictions as COCO results")
    export.add_argument("out", type=Path, metavar="OUT", help="a new folder")
    export.add_argument("--checkpoint", metavar="DIR", help=CHECKPOINT)
    export.add_argument("--onnx", action="store_true", help="as ONNX graphs, which need no torch")
    export.add_argument("--coco", type=Path, metavar="RUN", help="this run's predictions")
    export.add_argument("--annotations", type=Path, metavar="FILE", help="take COCO ids from it")

    cache = add("cache", "show the feature cache, or prune it")
    cache.add_argument("action", nargs="?", choices=("show", "prune"), default="show")
    cache.add_argument("keys", nargs="*", metavar="KEY", help="groups to prune, as shown")
    cache.add_argument(
        "--older-than", type=float, metavar="DAYS", help="prune what has not been used for so long"
    )
    cache.add_argument("--all", action="store_true", help="prune everything")
    cache.add_argument("--cache-dir", type=Path, metavar="DIR")
    return parser


def _add_photo_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", type=Path, metavar="IMAGE", help="a photo or a folder")
    parser.add_argument("phrases", nargs="*", metavar="PHRASE")
    parser.add_argument(
        "--example",
        action="append",
        default=[],
        metavar="[NAME=]PHOTO[:X0,Y0,X1,Y1]",
        help="a crop, or a box in another photo, in place of a phrase",
    )
    parser.add_argument("--checkpoint", metavar="DIR", help=CHECKPOINT)
    parser.add_argument(
        "--out", type=Path, metavar="PICTURE", help="draw the boxes; for a folder, into a folder"
    )
    parser.add_argument(
        "--tiles", type=int, metavar="N", help="the most tiles of a large photo; 0 for none"
    )
    parser.add_argument("--device", default="auto", help=DEVICES)
    parser.add_argument("--precision", choices=PRECISIONS, help="(default: the model's own)")


def _add_matcher_options(parser: argparse.ArgumentParser) -> None:
    models = parser.add_argument_group("models, by hub name or folder")
    models.add_argument("--encoder", help="CLIP, OpenCLIP, SigLIP (default), BLIP or BLIP-2")
    models.add_argument(
        "--detector", help="a CITE model (default: bundled-ranker), OWL-ViT, OWLv2, Grounding DINO"
    )
    models.add_argument("--llm", metavar="MODEL", help="a chat model to decompose captions")
    models.add_argument("--llm-url", metavar="URL", help="its OpenAI-compatible endpoint")
    models.add_argument("--llm-timeout", type=float, metavar="SECONDS", help="(default: 60)")
    models.add_argument("--device", help=DEVICES)
    models.add_argument("--precision", choices=PRECISIONS)
    models.add_argument("--cache-dir", type=Path, metavar="DIR")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = build_parser()
    options, rest = parser.parse_known_args(arguments)
    # argparse stops filling a list at the first option, as in `ground a.jpg cat --json dog`.
    listed = LISTS.get(options.command)
    if any(word.startswith("-") or not listed for word in rest):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if listed:
        getattr(options, listed).extend(rest)
    with command():
        if options.command in ("ground", "detect", "match"):
            preload_detector()
        import_module(f"cite.cli.{options.command}").run(options)
