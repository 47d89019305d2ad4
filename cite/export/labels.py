"""Detections as a labelled folder, which labelling tools import and CITE trains on."""

import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cite.boxes import Box
from cite.errors import CiteError
from cite.export.folder import new_folder
from cite.export.label_formats import WRITERS, Detection, Photo, Writer
from cite.words import normalise

log = logging.getLogger(__name__)

FORMATS = tuple(WRITERS)
DECIMALS = 2  # of a pixel
# XML cannot hold these, or a list with a name a line.
UNWRITABLE = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]"
# Readers also take a backslash for a slash, pass over hidden files, and strip a line's ends.
UNREADABLE_IN_NAME = re.compile(rf"{UNWRITABLE}|\\|^[.\s]|\s$|\s(?=\.[^.]*$)")


class Labelled(NamedTuple):
    name: str  # the photo's path relative to the photos' folder, with "/"
    size: tuple[int, int]  # upright
    classes: Sequence[int]
    boxes: Sequence[Box]
    scores: Sequence[float]


def check_labels_folder(folder: Path, photos: Path) -> None:
    """Refuse a folder that labels cannot go to, before any long work.

    `photos` is the folder of photos that will be labelled, or the one photo.
    """
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise CiteError(
                f"{folder} exists and is not empty, and labels never replace or join other files. "
                "Choose a new folder."
            )
        if folder.resolve().is_relative_to(photos.resolve()):
            raise CiteError(
                f"{folder} lies inside {photos}, where its copies of the photos would be taken for "
                "more photos. Choose a folder outside it."
            )
        above = next(filter(Path.exists, folder.resolve().parents))
    except OSError as error:
        raise CiteError(f"Cannot write {folder}: {error.strerror}.") from error
    if not above.is_dir() or not os.access(above, os.W_OK | os.X_OK):
        raise CiteError(f"Cannot write {folder}: {above} is not a folder that you can write to.")


def write_labels(
    folder: Path,
    format: str,
    class_names: Sequence[str],
    photos: Path,
    labelled: Iterable[Labelled],
) -> None:
    """Write the labels and a copy of each photo. The folder appears whole or not at all."""
    if format not in WRITERS:
        raise CiteError(f"Labels can be written as {', '.join(FORMATS)}, not as {format!r}.")
    writer, names = WRITERS[format], _checked(class_names)
    with new_folder(folder) as partial:
        (partial / writer.photo_folder).mkdir(parents=True)
        writer.write(partial, names, _copied(labelled, photos, partial, writer))


def _checked(class_names: Sequence[str]) -> list[str]:
    names: dict[str, str] = {}
    for given in class_names:
        name = " ".join(given.split())
        if not normalise(name) or re.search(UNWRITABLE, name):
            raise CiteError(f"{given!r} cannot be a class's name in a label file.")
        if normalise(name) in names:
            raise CiteError(f"{names[normalise(name)]!r} and {name!r} are one class. Give it once.")
        names[normalise(name)] = name
    return list(names.values())


def _copied(
    labelled: Iterable[Labelled], photos: Path, folder: Path, writer: Writer
) -> Iterator[Photo]:
    """Copies, since an edit through a link would reach the original."""
    for photo in labelled:
        name = _free_name(photo.name, folder, writer)
        if name != photo.name:
            log.warning(f"{photo.name!r} is named {name!r} in the labelled folder.")
        copy = folder / writer.photo_folder / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        (photos / photo.name).copy(copy)  # which shares the data where the disk can do so safely
        yield Photo(name, photo.size, list(_detections(photo)))


def _free_name(given: str, folder: Path, writer: Writer) -> str:
    """A name that reads back, and whose label file is its own: after a.jpg, a.png is a.png.png."""
    path = PurePosixPath(given)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise CiteError(f"{given!r} is not the name of a photo inside the photos' folder.")
    name = "/".join(UNREADABLE_IN_NAME.sub("_", part) for part in path.parts)
    while any((folder / file).exists() for file in writer.files_of(name)):
        name += path.suffix or "_"
    return name


def _detections(photo: Labelled) -> Iterator[Detection]:
    """Clipped to the photo, as labelling tools require."""
    for kind, box, score in zip(photo.classes, photo.boxes, photo.scores, strict=True):
        if not all(map(math.isfinite, box)):
            raise CiteError(f"{photo.name}: {list(box)} is not a box.")
        x0, y0, x1, y1 = (
            round(float(min(max(value, 0), side)), DECIMALS)
            for value, side in zip(box, photo.size * 2, strict=True)
        )
        if x1 > x0 and y1 > y0:
            yield Detection(int(kind), (x0, y0, x1, y1), round(float(score), 4))
