"""`cite ground`."""

import json
import logging
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from cite.drawing import check_picture_path
from cite.errors import CiteError, PhotoError
from cite.grounding.grounder import check_question, load
from cite.grounding.results import Hit
from cite.images import photo_files, photo_size
from cite.runtime import progress
from cite.words import locate_phrases, split_words

log = logging.getLogger(__name__)


def run(options: Namespace) -> None:
    question = check_question(options.phrases, options.caption, options.top)
    many = options.image.is_dir()
    photos = _photos_in(options.image) if many else [options.image]
    if not many:
        photo_size(options.image)  # a wrong name should not wait for the model
    pictures = _pictures(options.out, options.image, photos) if options.out else {}
    grounder = load(options.checkpoint, options.device, options.precision)
    if options.caption:
        _warn_about_caption(options.phrases, options.caption, grounder.model.network.reads_captions)

    rows, unreadable = [], 0
    outcomes = grounder.stream(photos, [question] * len(photos), options.top)
    for hits, path in zip(
        progress(outcomes, "Grounding", "photo", len(photos)), photos, strict=True
    ):
        if isinstance(hits, PhotoError):
            if not many:
                raise hits
            log.warning(f"Skipped: {hits}")
            unreadable += 1
            continue
        if options.json:
            rows += [({"image": str(path)} if many else {}) | asdict(hit) for hit in hits]
        else:
            print("\n".join(f"{path}: " * many + _line(hit) for hit in hits))
        if pictures:
            hits.save(pictures[path])
    if options.json:
        print(json.dumps(rows, indent=2))
    if unreadable:
        raise CiteError(f"{unreadable} of the {len(photos)} photos could not be read.")


def _photos_in(folder: Path) -> list[Path]:
    photos = sorted(Path(entry.path) for entry in photo_files(folder))
    if not photos:
        raise CiteError(f"{folder} holds no photos.")
    return photos


def _pictures(out: Path, image: Path, photos: list[Path]) -> dict[Path, Path]:
    """Where each photo's picture goes."""
    if out.resolve().is_relative_to(image.resolve()):
        raise CiteError(f"--out {out} would write over or among the photos. Choose another place.")
    many = image.is_dir()
    paths = {path: out / f"{path.relative_to(image)}.png" if many else out for path in photos}
    for path in paths.values():
        check_picture_path(path)
    return paths


def _warn_about_caption(phrases: list[str], caption: str, reads_captions: bool) -> None:
    if not reads_captions:
        log.warning("This model does not use captions; each phrase is answered alone.")
        return
    for phrase in phrases:
        if locate_phrases([split_words(phrase)], split_words(caption)) == [None]:
            log.warning(f"{phrase!r} is not in the caption, so it is answered alone.")


def _line(hit: Hit) -> str:
    box = ", ".join(f"{value:.0f}" for value in hit.box)
    line = f"{hit.phrase}: [{box}] score {hit.score:.2f}, presence {hit.presence:.2f}"
    return line + " (probably absent)" * (not hit.present)
