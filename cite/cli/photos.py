"""What `cite ground` and `cite detect` share: their prompts, their photos and their pictures."""

import logging
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cite.drawing import check_picture_path
from cite.errors import CiteError, PhotoError
from cite.grounding.examples import Example
from cite.grounding.questions import Prompt, check_tiles
from cite.grounding.results import Hit, Hits
from cite.images import SUFFIXES, photo_size, photos_in
from cite.tiles import USUAL_TILES

log = logging.getLogger(__name__)

WITH_BOX = re.compile(r"(.+):([^:/\\]*,[^:/\\]*)", re.DOTALL)


def prompts_of(options: Namespace) -> list[Prompt]:
    for phrase in options.phrases:  # as the shell makes of photos/*.jpg
        if phrase.lower().endswith(SUFFIXES) and Path(phrase).is_file():
            raise CiteError(
                f"{phrase} is a photo, and no phrase. For several photos, give their folder. "
                "To find things like the one in it, use --example."
            )
    return [*options.phrases, *map(parse_example, options.example)]


def parse_example(text: str) -> Example:
    """[NAME=]PHOTO[:X0,Y0,X1,Y1]. A file's own name may hold any of those signs."""
    name, box = "", None
    if not Path(text).exists() and (parts := WITH_BOX.fullmatch(text)):
        text, box = parts[1], parts[2].split(",")
    if not Path(text).exists() and "=" in text:
        name, _, text = text.partition("=")
    photo_size(path := Path(text).expanduser())
    corners: Any = box
    return Example(path, corners, name)


class PhotoJob:
    """A wrong name is refused here, so that it does not wait for the model."""

    def __init__(self, options: Namespace) -> None:
        self.is_folder = options.image.is_dir()
        self.photos = photos_in(options.image) if self.is_folder else [options.image]
        if not self.is_folder:
            photo_size(options.image)
        self.pictures = _pictures(options.out, options.image, self.photos) if options.out else {}
        self.tiles = USUAL_TILES if options.tiles is None else options.tiles
        check_tiles(self.tiles)
        self.unreadable = 0

    def readable(self, outcomes: Iterable[Hits | PhotoError]) -> Iterator[tuple[Path, Hits]]:
        """It draws each photo's hits, and reports and passes over a folder's unreadable photos."""
        for hits, path in zip(outcomes, self.photos, strict=True):
            if not isinstance(hits, PhotoError):
                yield path, hits
                if self.pictures:
                    hits.save(self.pictures[path])
            elif self.is_folder:
                log.warning(f"Skipped: {hits}")
                self.unreadable += 1
            else:
                raise hits

    def finish(self) -> None:
        if self.unreadable:
            raise CiteError(
                f"{self.unreadable} of the {len(self.photos)} photos could not be read."
            )


def _pictures(out: Path, image: Path, photos: list[Path]) -> dict[Path, Path]:
    """Where each photo's picture goes."""
    if out.resolve().is_relative_to(image.resolve()):
        raise CiteError(f"--out {out} would write over or among the photos. Choose another place.")
    many = image.is_dir()
    paths = {path: out / f"{path.relative_to(image)}.png" if many else out for path in photos}
    for path in paths.values():
        check_picture_path(path)
    return paths


def describe_box(hit: Hit) -> str:
    box = ", ".join(f"{value:.0f}" for value in hit.box)
    return f"{hit.phrase}: [{box}] score {hit.score:.2f}"
