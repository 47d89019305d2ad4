"""Folders with a label file for each photo: finding the files, and pairing them with photos."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from cite.datasets.instances import without_suffix
from cite.folders import entries, walk
from cite.images import SUFFIXES
from cite.words import normalise

# Folders that say what kind of file they hold, and not which photo it is.
KIND_FOLDERS = {"images", "jpegimages", "photos", "img", "labels", "annotations", "xml", "xmls"}
SAMPLED = 8  # files of a folder that are looked at to tell its format


def photos_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(SUFFIXES)]


def first_files(folder: Path, suffix: str, nested: bool = False) -> list[Path]:
    names = (
        (name for name, _ in walk(folder)) if nested else sorted(e.name for e in entries(folder))
    )
    chosen = (name for name in names if name.lower().endswith(suffix))
    return [folder / name for name in islice(chosen, SAMPLED)]


def with_folders(base: Path, names: Collection[str]) -> list[Path]:
    """The files that exist and their folders, whose names may be what gives the split."""
    folders = {above for name in set(map(posixpath.dirname, names)) for above in _lineage(name)}
    return [path for name in (*names, *sorted(folders)) if (path := base / name).exists()]


def pair_up(labels: Iterable[str], photos: Iterable[str]) -> dict[str, list[str]]:
    """Each label file's photo, by its path. It has several if they differ only in suffix."""
    pairs: dict[str, list[str]] = {}
    labels, photos = list(labels), list(photos)
    for key in (_mirrored_path, loose_path):
        pairs |= _matches(labels, photos, key)
        taken = {photo for found in pairs.values() for photo in found}
        labels = [label for label in labels if label not in pairs]
        photos = [photo for photo in photos if photo not in taken]
    # The name alone decides only between folders that nothing else has paired.
    settled = {posixpath.dirname(name) for name in (*pairs, *taken)}
    labels, photos = (
        [name for name in names if posixpath.dirname(name) not in settled]
        for names in (labels, photos)
    )
    return pairs | _matches(labels, photos, lambda name: loose_path(name)[-1])


def loose_path(name: str) -> tuple[str, ...]:
    """What `labels/train/A.txt` and `train/images/a.jpg` have in common."""
    *folders, stem = map(normalise, without_suffix(name).split("/"))
    return *(folder for folder in folders if folder not in KIND_FOLDERS), stem


def _mirrored_path(name: str) -> tuple[str, ...]:
    *folders, stem = without_suffix(name).split("/")
    for place, folder in enumerate(folders):
        if folder.lower() in KIND_FOLDERS:
            folders[place] = ""
            break
    return *folders, stem


def _matches(
    labels: list[str], photos: list[str], key: Callable[[str], Hashable]
) -> dict[str, list[str]]:
    labels_by_key: dict[Hashable, list[str]] = defaultdict(list)
    photos_by_key: dict[Hashable, list[str]] = defaultdict(list)
    for names, by_key in ((labels, labels_by_key), (photos, photos_by_key)):
        for name in names:
            by_key[key(name)].append(name)
    return {
        found[0]: photos_by_key[shared]
        for shared, found in labels_by_key.items()
        if len(found) == 1 and shared in photos_by_key
    }


def _lineage(folder: str) -> Iterator[str]:
    while folder.strip("/") and not Path(folder).is_absolute():
        yield folder
        folder = posixpath.dirname(folder)
