"""`cite ground`."""

import json
import logging
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from cite.drawing import PALETTE, Mark, draw_boxes, save_picture
from cite.errors import CiteError, PhotoError
from cite.grounding.grounder import Hit, check_request, load
from cite.images import SUFFIXES, photo_size, read_photo
from cite.runtime import map_on_cores
from cite.words import locate_phrases, split_words

log = logging.getLogger(__name__)

LARGEST_PICTURE = 2048


def run(options: Namespace) -> None:
    check_request(options.phrases, options.caption, options.top)
    many = options.image.is_dir()
    photos = _photos_in(options.image) if many else [options.image]
    if not many:
        photo_size(options.image)  # a wrong name should not wait for the model
    _check_out(options.out, options.image)
    grounder = load(options.checkpoint, options.device)
    if options.caption:
        _warn_about_caption(options.phrases, options.caption, grounder.model.network.reads_captions)
    grounder.encoders.prepare()

    def encode(path: Path) -> object:
        try:
            return grounder.encode(path)
        except PhotoError as error:
            if not many:
                raise
            log.warning(f"Skipped: {error}")
            return None

    rows, unreadable = [], 0
    encoded: Iterable = map_on_cores(encode, photos) if many else map(encode, photos)
    for path, photo in zip(
        photos, tqdm(encoded, total=len(photos), unit="photo", delay=3), strict=True
    ):
        if photo is None:
            unreadable += 1
            continue
        hits = grounder.ground(photo, options.phrases, options.caption, options.top)
        if options.json:
            rows += [({"image": str(path)} if many else {}) | asdict(hit) for hit in hits]
        else:
            print("\n".join(f"{path}: " * many + _line(hit) for hit in hits))
        if options.out:
            name = f"{path.relative_to(options.image)}.png" if many else ""
            _draw(path, hits, options.phrases, options.out / name)
    if options.json:
        print(json.dumps(rows, indent=2))
    if unreadable:
        raise CiteError(f"{unreadable} of the {len(photos)} photos could not be read.")


def _photos_in(folder: Path) -> list[Path]:
    photos = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not photos:
        raise CiteError(f"{folder} holds no photos.")
    return photos


def _check_out(out: Path | None, image: Path) -> None:
    if out and (
        out.resolve().is_relative_to(image.resolve())
        or (out.exists() and image.exists() and out.samefile(image))
    ):
        raise CiteError(f"--out {out} would write over or among the photos. Choose another place.")


def _warn_about_caption(phrases: list[str], caption: str, reads_captions: bool) -> None:
    if not reads_captions:
        log.warning("This model does not use captions; each phrase is answered alone.")
        return
    for phrase in phrases:
        if locate_phrases([split_words(phrase)], split_words(caption)) == [None]:
            log.warning(f"{phrase!r} is not in the caption, so it is answered alone.")


def _line(hit: Hit) -> str:
    box = ", ".join(f"{value:.0f}" for value in hit.box)
    return f"{hit.phrase}: [{box}] score {hit.score:.2f}" + " (probably absent)" * (not hit.present)


def _draw(path: Path, hits: list[Hit], phrases: list[str], out: Path) -> None:
    photo = read_photo(path)
    marks = [
        Mark(
            hit.box,
            f"{hit.phrase} {hit.score:.2f}" + " (absent?)" * (not hit.present),
            PALETTE[phrases.index(hit.phrase) % len(PALETTE)],
        )
        for hit in hits
    ]
    save_picture(draw_boxes(photo, marks, min(max(photo.size), LARGEST_PICTURE)), out)
