"""The user's own table of photo, phrase and box."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import ClassVar, Literal

from pydantic import Field

from cite.boxes import Box
from cite.datasets.base import DATASETS, Dataset, Phrase, Sample
from cite.datasets.splitting import SPLIT_WORDS, hold_out
from cite.datasets.table_boxes import BoxColumns, BoxFormat, find_box_columns
from cite.datasets.table_paths import PhotoFinder
from cite.datasets.table_rows import JSON_SUFFIXES, Row, column_key, read_rows
from cite.errors import CiteError, first_few
from cite.images import photo_size
from cite.words import normalise

SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
LAYOUT = "one .csv or .jsonl file and the photos"
HEADER_BYTES = 1 << 13
# The first name that a table has is the one used.
NAMES = {
    "image": (
        "imagepath",
        "photopath",
        "filepath",
        "path",
        "image",
        "photo",
        "filename",
        "file",
        "imagename",
        "imagefile",
        "img",
    ),
    "phrase": ("phrase", "text", "query", "expression", "description", "label"),
    "split": ("split", "subset"),
    "category": ("category",),
    "caption": ("caption", "sentence"),
    "group": ("group",),
}


@dataclass
class Mention:
    text: str
    line: int
    boxes: list[Box] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)


@dataclass
class Photo:
    line: int
    split: str = ""
    group: str = ""
    mentions: dict[tuple[str, str], Mention] = field(default_factory=dict)  # by phrase and caption


@DATASETS.register("table")
class Table(Dataset):
    file: Path | None = None  # by default the root itself, or the one table in it
    encoding: str = "utf-8-sig"
    box_format: BoxFormat | None = None  # if the column names do not say
    units: Literal["pixels", "fractions"] = "pixels"  # fractions of the photo's sides
    merge: bool = False  # one box around a phrase's boxes, instead of each being an answer
    val_fraction: float = Field(default=0.1, gt=0, lt=1)  # where there is no split column
    test_fraction: float = Field(default=0.1, ge=0, lt=1)

    photo_folders: ClassVar[tuple[str, ...]] = ("", "images", "photos")

    @classmethod
    def recognises(cls, root: Path) -> bool:
        """Other formats come with tables too, such as of captions, so the header must fit."""
        return root.is_file() or any(map(_starts_as_labels, _tables_in(root)))

    @cached_property
    def path(self) -> Path:
        if self.file:
            return self.root / self.file
        if self.root.is_file():
            return self.root
        found = _tables_in(self.root)
        if len(found) > 1:
            raise CiteError(
                f"{self.root} has several tables: {first_few([p.name for p in found])}. "
                "Choose with dataset.file=NAME."
            )
        if not found:
            raise self.wrong_root("has no table", LAYOUT)
        return found[0]

    @cached_property
    def finder(self) -> PhotoFinder:
        bases = [self.images] if self.images else dict.fromkeys([self.path.parent, self.root])
        return PhotoFinder([base / folder for base in bases for folder in self.photo_folders])

    def photo_path(self, sample: Sample) -> Path:
        return self.finder.find(sample.file)

    def sources(self) -> list[Path]:
        if self.units == "pixels":
            return [self.path]
        photos = map(self.finder.find, self._photos())
        return [self.path, *filter(Path.exists, photos)]  # their sizes go into the boxes

    def read(self) -> Iterator[tuple[str, Sample]]:
        photos = self._photos()
        corners = [
            value
            for photo in photos.values()
            for m in photo.mentions.values()
            for box in m.boxes
            for value in box
        ]
        if corners and (max(corners) < 2) != (self.units == "fractions"):
            other = "fractions" if self.units == "pixels" else "pixels"
            raise CiteError(
                f"{self.path}: the largest coordinate is {max(corners):g}, "
                f"so the boxes seem to be in {other}. If so, set dataset.units={other}."
            )
        self._refuse_ambiguous_paths(photos)
        splits = self._splits(photos)
        for name, photo in photos.items():
            path = self.finder.find(name)
            width, height = (
                photo_size(path) if self.units == "fractions" and path.is_file() else (1, 1)
            )
            phrases = [
                Phrase(
                    m.text,
                    [(a * width, b * height, c * width, d * height) for a, b, c, d in m.boxes],
                    m.categories,
                    caption,
                    self.merge,
                )
                for (_, caption), m in photo.mentions.items()
            ]
            yield splits[name], Sample(name, name, None, phrases)

    def _photos(self) -> dict[str, Photo]:
        photos: dict[str, Photo] = {}
        layouts: dict[tuple[str, ...], tuple[dict[str, str], BoxColumns | None]] = {}
        for row in read_rows(self.path, self.encoding, _has_photo_and_phrase):
            try:
                if (keys := tuple(row.cells)) not in layouts:
                    layouts[keys] = self._layout(keys)
                self._add(photos, row, *layouts[keys])
            except ValueError as error:
                raise CiteError(f"{self.path}, line {row.line}: {error}.") from error
        if not photos:
            raise CiteError(f"{self.path} has no rows.")
        return photos

    def _layout(self, keys: tuple[str, ...]) -> tuple[dict[str, str], BoxColumns | None]:
        if not _has_photo_and_phrase(keys):
            raise ValueError("a row needs an image and a phrase")
        columns = {
            role: key for role, names in NAMES.items() for key in reversed(names) if key in keys
        }
        # In JSON Lines an absent phrase may leave the box's keys out.
        bare = self.path.suffix.lower() in JSON_SUFFIXES and set(keys) <= set(columns.values())
        return columns, None if bare else find_box_columns(keys, self.box_format)

    def _add(
        self,
        photos: dict[str, Photo],
        row: Row,
        columns: dict[str, str],
        box_columns: BoxColumns | None,
    ) -> None:
        values = {role: row.cells[key] for role, key in columns.items()}
        cells = defaultdict(
            str, {role: str(value).strip() for role, value in values.items() if value is not None}
        )
        for role in ("image", "phrase"):
            if not normalise(cells[role]):
                raise ValueError(f"the {role} is empty")
        if "split" in columns and cells["split"].casefold() not in SPLIT_WORDS:
            raise ValueError(f"the split must be train, val or test, not {cells['split']!r}")
        name = posixpath.normpath(unicodedata.normalize("NFC", cells["image"]).replace("\\", "/"))
        if name == ".":
            raise ValueError("the image is not a file's name")
        split, group = SPLIT_WORDS.get(cells["split"].casefold(), ""), normalise(cells["group"])
        photo = photos.setdefault(name, Photo(row.line, split, group))
        for role, first, here in (("split", photo.split, split), ("group", photo.group, group)):
            if first != here:
                raise ValueError(
                    f"{name} has the {role} {here!r} here, but {first!r} on line {photo.line}"
                )

        box = box_columns and box_columns.read(row.cells, row.semicolons)
        text = " ".join(cells["phrase"].split())
        mention = photo.mentions.setdefault(
            (normalise(text), " ".join(cells["caption"].split())), Mention(text, row.line)
        )
        if mention.line != row.line and bool(box) != bool(mention.boxes):
            raise ValueError(
                f"this row and line {mention.line} disagree on whether {text!r} is in {name}"
            )
        if box in mention.boxes or (not box and mention.line != row.line):
            self.note("repeated rows, counted once")
        elif box:
            mention.boxes.append(box)
        if (category := normalise(cells["category"])) and category not in mention.categories:
            mention.categories.append(category)

    def _refuse_ambiguous_paths(self, photos: dict[str, Photo]) -> None:
        names: dict[Path, str] = {}
        for name, photo in photos.items():
            first = names.setdefault(self.finder.find(name), name)
            if first != name:
                raise CiteError(
                    f"{self.path}, line {photo.line}: {name} and {first} lead to the same file. "
                    "Write each photo's name one way."
                )

    def _splits(self, photos: dict[str, Photo]) -> dict[str, str]:
        given = {name: photo.split for name, photo in photos.items() if photo.split}
        if given and len(given) < len(photos):
            line = next(photo.line for photo in photos.values() if not photo.split)
            raise CiteError(f"{self.path}, line {line}: this row has no split, but others do.")
        if "val" in given.values() or (given and "train" not in given.values()):
            return given
        shares = (
            {"val": self.val_fraction}
            if given
            else {"test": self.test_fraction, "val": self.val_fraction}
        )
        # By the file's own name, so that moving the folder does not reshuffle the splits.
        groups = {
            name: photo.group or normalise(PurePosixPath(name).name)
            for name, photo in photos.items()
            if photo.split != "test"
        }
        drawn = hold_out(groups.values(), shares, self.seed)
        splits = {name: drawn[group] for name, group in groups.items()}
        if given:
            self.note(
                "train photos set aside as val, which no row has",
                list(splits.values()).count("val"),
            )
        return given | splits


def _has_photo_and_phrase(keys: Collection[str]) -> bool:
    return all(any(name in keys for name in NAMES[role]) for role in ("image", "phrase"))


def _tables_in(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.glob("*")
        if path.suffix.lower() in SUFFIXES and not path.name.startswith((".", "~$"))
    )


def _starts_as_labels(path: Path) -> bool:
    """In any encoding, so that reading can go on to say what is wrong with the file."""
    with path.open("rb") as file:
        start = file.read(HEADER_BYTES).replace(b"\0", b"").decode("ascii", "ignore")
    return _has_photo_and_phrase([column_key(cell) for cell in re.split(r"[,;|:\t\r\n]", start)])
