"""`cite ground`."""

import json
import logging
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from cite.cli.pictures import check_out, drawn, hit_marks
from cite.drawing import save_picture
from cite.errors import CiteError, PhotoError
from cite.grounding.grounder import EncodedPhoto, Hit, check_request, load
from cite.images import photo_files, photo_size
from cite.runtime import map_on_cores, progress
from cite.words import locate_phrases, split_words

log = logging.getLogger(__name__)


def run(options: Namespace) -> None:
    check_request(options.phrases, options.caption, options.top)
    many = options.image.is_dir()
    photos = _photos_in(options.image) if many else [options.image]
    if not many:
        photo_size(options.image)  # a wrong name should not wait for the model
    check_out(options.out, options.image)
    grounder = load(options.checkpoint, options.device)
    if options.caption:
        _warn_about_caption(options.phrases, options.caption, grounder.model.network.reads_captions)
    grounder.encoders.prepare()

    def encode(path: Path) -> EncodedPhoto | None:
        try:
            return grounder.encode(path)
        except PhotoError as error:
            if not many:
                raise
            log.warning(f"Skipped: {error}")
            return None

    rows, unreadable = [], 0
    encoded = map_on_cores(encode, photos)
    for path, photo in zip(
        photos, progress(encoded, "Grounding", "photo", len(photos)), strict=True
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
            save_picture(drawn(path, hit_marks(hits)), options.out / name)
    if options.json:
        print(json.dumps(rows, indent=2))
    if unreadable:
        raise CiteError(f"{unreadable} of the {len(photos)} photos could not be read.")


def _photos_in(folder: Path) -> list[Path]:
    photos = sorted(Path(entry.path) for entry in photo_files(folder))
    if not photos:
        raise CiteError(f"{folder} holds no photos.")
    return photos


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
