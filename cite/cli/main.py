"""The `cite` command. Each subcommand's module is imported only when it runs."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from cite.cli.console import command


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cite", description="Find phrases in photos. To train, see cite-train --help."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument("--json", action="store_true", help="print JSON alone")
        return subparser

    ground = add("ground", "find phrases in a photo, or in each photo of a folder")
    ground.add_argument("image", type=Path, metavar="IMAGE", help="a photo or a folder")
    ground.add_argument("phrases", nargs="+", metavar="PHRASE")
    ground.add_argument(
        "--checkpoint", metavar="DIR", help="a model folder or hub id (default: the bundled model)"
    )
    ground.add_argument("--caption", metavar="TEXT", help="the sentence that the phrases come from")
    ground.add_argument(
        "--top", type=int, default=1, metavar="N", help="boxes a phrase (default: 1)"
    )
    ground.add_argument(
        "--out", type=Path, metavar="PICTURE", help="draw the boxes; for a folder, into a folder"
    )
    ground.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")

    check = add("check", "count a data set and find its faults, before any long work")
    check.add_argument(
        "dataset", metavar="DATASET", help="flickr30k, referit, visual_genome, coco, table or hdf5"
    )
    check.add_argument("root", type=Path, metavar="ROOT")
    check.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="settings, as for train.py"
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

    cache = add("cache", "show the feature cache, or prune it")
    cache.add_argument("action", nargs="?", choices=("show", "prune"), default="show")
    cache.add_argument("keys", nargs="*", metavar="KEY", help="groups to prune, as shown")
    cache.add_argument(
        "--older-than", type=float, metavar="DAYS", help="prune what has not been used for so long"
    )
    cache.add_argument("--all", action="store_true", help="prune everything")
    cache.add_argument("--cache-dir", type=Path, metavar="DIR")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = build_parser()
    options, rest = parser.parse_known_args(arguments)
    # argparse stops filling a list at the first option, as in `ground a.jpg cat --json dog`.
    listed = {"ground": "phrases", "check": "overrides", "cache": "keys"}[options.command]
    if any(word.startswith("-") for word in rest):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    getattr(options, listed).extend(rest)
    with command():
        import_module(f"cite.cli.{options.command}").run(options)
