"""Find a folder's COCO files, and the photos that they name."""

import filecmp
import posixpath
import re
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from cite.datasets.files import read_start
from cite.datasets.label_files import first_files
from cite.datasets.splitting import by_split, splits_named_in
from cite.errors import CiteError
from cite.words import split_words

NOT_BOXES = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")
FIRST_KEY = re.compile(r'"(images|annotations|categories|licenses|info)"\s*:')
# With no split in its name a file must show more: other formats have `info` and `categories` too.
OWN_LIST = re.compile(r'"(images|annotations|licenses)"\s*:\s*\[')
USUAL_FOLDERS = ("", "images", "photos", "data", "JPEGImages")


def files_by_split(root: Path) -> dict[str, list[Path]]:
    return by_split(
        root, filter(_may_hold_boxes, sorted([*root.glob("*.json"), *root.glob("*/*.json")]))
    )


def unsplit_files(root: Path) -> list[Path]:
    """Such as CVAT's annotations/instances_default.json and Label Studio's result.json."""
    if any(root.glob("refs(*).p")):  # RefCOCO's instances.json
        return []
    paths = [*first_files(root, ".json"), *first_files(root / "annotations", ".json")]
    return [
        path
        for path in filter(_may_hold_boxes, paths)
        if not splits_named_in(path.name) and _is_object_with(OWN_LIST, read_start(path, 1 << 18))
    ]


def starts_as_coco(path: Path) -> bool:
    return _is_object_with(FIRST_KEY, read_start(path))


def photo_places(base: Path) -> list[str]:
    """The base, and its folders: `train2017`, `images`, `images/train`, and the like."""
    folders = [*base.glob("*/"), *base.glob("images/*/")]
    return ["", *sorted(folder.relative_to(base).as_posix() for folder in folders)]


class PhotoPlaces:
    """Which photo each name in one annotation file means, where several folders have the name."""

    def __init__(self, base: Path, file: Path, split: str, names: Collection[str]) -> None:
        self.base, self.file, self.names = base, file, names
        self.places = photo_places(base)
        # Exports often number each split's photos from 1, in a folder named for the split.
        self.own = [place for place in self.places if split in splits_named_in(place)]
        if not split:  # CVAT keeps the photos of instances_default.json in images/default
            self.own = [f"images/{file.stem.removeprefix('instances_')}"]

    def find(self, name: str) -> str:
        """A name that leads to the photo, if the places are searched in their order."""
        for place in self.own:
            if self._holds(place, name):
                return f"{place}/{name}"
        holders = [place for place in self.places if self._holds(place, name)]
        if not holders:  # Label Studio writes the path on its own server
            short = posixpath.basename(name)
            is_moved = self._short_names[short] == 1 and self._holds("images", short)
            return f"images/{short}" if is_moved else name
        chosen = self._choose(holders, name) if len(holders) > 1 else holders[0]
        return name if chosen == holders[0] else f"{chosen}/{name}"

    def _choose(self, holders: list[str], name: str) -> str:
        if Path(name).is_absolute():
            return holders[0]
        words = set(split_words(f"{self.file.parent.name} {self.file.stem}"))
        named = [p for p in holders if p and set(split_words(posixpath.basename(p))) <= words]
        usual = [place for place in holders if place in USUAL_FOLDERS]
        if usual or len(named) == 1:
            return (usual or named)[0]
        if len(complete := [place for place in holders if place in self._complete]) == 1:
            return complete[0]
        first, *others = (self.base / place / name for place in holders)
        for other in others:
            if not filecmp.cmp(first, other, shallow=False):
                raise CiteError(
                    f"{self.file}: {name} could be {first} or {other}. Put the folder in each "
                    "file_name, or set dataset.images to the right one."
                )
        return holders[0]

    def _holds(self, place: str, name: str) -> bool:
        return (self.base / place / name).exists()

    @cached_property
    def _complete(self) -> list[str]:
        return [p for p in self.places if all(self._holds(p, name) for name in self.names)]

    @cached_property
    def _short_names(self) -> Counter[str]:
        return Counter(map(posixpath.basename, self.names))


def _may_hold_boxes(path: Path) -> bool:
    return not path.name.startswith((".", *NOT_BOXES))


def _is_object_with(key: re.Pattern[str], start: str) -> bool:
    return start.lstrip().startswith("{") and key.search(start) is not None
