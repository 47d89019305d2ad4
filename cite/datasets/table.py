"""The user's own tables of photo, phrase and box, and those that labelling tools export."""

import posixpath
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import ClassVar, Literal

from cite.boxes import Box, Size
from cite.datasets.base import DATASETS, Phrase, Sample
from cite.datasets.files import on_line, read_names
from cite.datasets.instances import size_if_readable
from cite.datasets.odvg import starts_as_odvg
from cite.datasets.splitting import (
    SPLIT_WORDS,
    Placed,
    SelfSplitting,
    one_a_split,
    original_of,
    split_of_folder,
)
from cite.datasets.table_boxes import BoxFormat
from cite.datasets.table_columns import Columns, Role, find_columns, lacking, states_sizes
from cite.datasets.table_files import starts_as_labels, tables_in
from cite.datasets.table_paths import PhotoFinder
from cite.datasets.table_rows import JSON_SUFFIXES, Row, read_rows
from cite.datasets.table_tools import plain_rows
from cite.datasets.units import check_units, in_pixels
from cite.datasets.yolo_files import YAML_SUFFIXES
from cite.errors import CiteError
from cite.folders import subfolders
from cite.words import normalise

LAYOUT = "a .csv or .jsonl file and the photos"
CLASS_LIST = "classes.txt"


@dataclass
class Mention:
    text: str
    line: int
    boxes: dict[Box, int] = field(default_factory=dict)  # each with its line
    categories: list[str] = field(default_factory=list)


@dataclass
class Photo:
    table: Path
    line: int
    split: str = ""
    group: str = ""
    size: Size | None = None  # as the table states it
    lists_classes: bool = True  # and not phrases
    mentions: dict[tuple[str, str], Mention] = field(default_factory=dict)  # by phrase and caption

    def place(self, line: int | None = None) -> str:
        return f"{self.table}, line {line or self.line}"


@DATASETS.register("table")
class Table(SelfSplitting):
    file: Path | None = None  # by default the root itself, its one table, or one for each split
    encoding: str = "utf-8-sig"
    columns: dict[Role, str] | None = None  # where the table has other names for them
    box_format: BoxFormat | None = None  # if the column names do not say
    units: Literal["pixels", "fractions"] = "pixels"  # fractions of the photo's sides
    merge: bool = False  # one box around a phrase's boxes, instead of each being an answer
    exhaustive: bool | None = None  # whether it lists every object; by default, if it has classes

    photo_folders: ClassVar[tuple[str, ...]] = ("", "images", "photos")

    @classmethod
    def recognises(cls, root: Path) -> bool:
        """Other formats come with tables too, such as of captions, so the header must fit."""
        if root.is_file():
            return root.suffix not in YAML_SUFFIXES and not starts_as_odvg(root)
        return any(map(starts_as_labels, tables_in(root)))

    @cached_property
    def tables(self) -> dict[str, Path]:
        """By split, or under "" if the table's place names none."""
        if self.file or self.root.is_file():
            return {"": self.root / (self.file or "")}
        found = tables_in(self.root)
        if not found:
            raise self.wrong_root("has no table", LAYOUT)
        if len(found) == 1 and found[0].parent == self.root:
            return {"": found[0]}
        return one_a_split(self.root, found, "tables")

    @cached_property
    def finder(self) -> PhotoFinder:
        beside = [self.tables[""].parent] if "" in self.tables else []
        bases = [self.images] if self.images else dict.fromkeys([*beside, self.root])
        return PhotoFinder([base / folder for base in bases for folder in self.photo_folders])

    def photo_path(self, sample: Sample) -> Path:
        return self.finder.find(sample.file)

    def class_names(self) -> list[str]:
        path = self.root / CLASS_LIST
        return read_names(path) if path.is_file() else []

    def sources(self) -> list[Path]:
        tables = list(self.tables.values())
        if self.units == "pixels" and "" in self.tables:
            first = islice(self._rows(tables[0]), 1)
            if not any(states_sizes(row.cells) for row in first):
                return tables
        # Their sizes go into the boxes, and a split's table looks for them in its own folder.
        return [*tables, *filter(Path.exists, map(self.finder.find, self._photos()))]

    def read(self) -> Iterator[tuple[str, Sample]]:
        photos = self._photos()
        mentions = [(photo, m) for photo in photos.values() for m in photo.mentions.values()]
        boxes = ((p.place(line), box) for p, m in mentions for box, line in m.boxes.items())
        check_units(boxes, self.units)
        self._refuse_ambiguous_paths(photos)
        unsplit = [photo for photo in photos.values() if not photo.split]
        if 0 < len(unsplit) < len(photos):
            raise CiteError(f"{unsplit[0].place()}: this row has no split, but others do.")
        exhaustive = self.exhaustive
        if exhaustive is None:  # a table that has to say what is absent does not list everything
            exhaustive = (
                not self.merge
                and all(photo.lists_classes for photo in photos.values())
                and all(mention.boxes for _, mention in mentions)
            )
        groups = _groups(photos)
        return self.with_splits(
            [
                Placed(
                    photo.split,
                    self._sample(name, photo, exhaustive),
                    groups[name],
                    not photo.mentions,
                )
                for name, photo in photos.items()
            ]
        )

    def _sample(self, name: str, photo: Photo, exhaustive: bool) -> Sample:
        phrases = [
            Phrase(m.text, list(m.boxes), m.categories, caption, self.merge)
            for (_, caption), m in photo.mentions.items()
            if m.boxes or not exhaustive
        ]
        sample = Sample(name, name, None, phrases, exhaustive)
        if self.units == "fractions":
            return in_pixels(sample, size_if_readable(self.finder.find(name)))
        if photo.size and size_if_readable(self.finder.find(name)) not in (None, photo.size):
            return sample._replace(size=photo.size)
        return sample

    def _rows(self, table: Path) -> Iterator[Row]:
        rows = read_rows(table, self.encoding, lambda keys: lacking(keys, self._renamed))
        return plain_rows(table, rows)

    @property
    def _renamed(self) -> dict[str, str]:
        return {str(role): name for role, name in (self.columns or {}).items()}

    def _photos(self) -> dict[str, Photo]:
        photos: dict[str, Photo] = {}
        for split, table in self.tables.items():
            layouts: dict[tuple[str, ...], Columns] = {}
            is_json, folders = table.suffix.lower() in JSON_SUFFIXES, self._own_folders(split)
            for row in self._rows(table):
                with on_line(table, row.line):
                    if (keys := tuple(row.cells)) not in layouts:
                        layouts[keys] = find_columns(keys, self._renamed, self.box_format, is_json)
                    cells = layouts[keys].texts(row)
                    name = self._name(cells["image"], folders)
                    first = Photo(table, row.line, _split(cells, split), normalise(cells["group"]))
                    photo = photos.setdefault(name, first)
                    _require_agreement(name, photo, first)
                    self._add(name, photo, row, layouts[keys], cells)
        if not photos:
            raise CiteError(f"{next(iter(self.tables.values()))} has no rows.")
        return photos

    def _own_folders(self, split: str) -> list[str]:
        """Where the photos of a split's table lie apart, as in `train/` or `images/train/`."""
        if not split:
            return []
        base = self.images or self.root
        above = [base / folder for folder in self.photo_folders]
        named = [
            f for place in above for f in subfolders(place) if split_of_folder(f.name) == split
        ]
        inner = (folder / name for folder in named for name in self.photo_folders)
        return [folder.relative_to(base).as_posix() for folder in inner if folder.is_dir()]

    def _name(self, written: str, own_folders: list[str]) -> str:
        if not normalise(written):
            raise ValueError("the image is empty")
        name = posixpath.normpath(unicodedata.normalize("NFC", written).replace("\\", "/"))
        if name == ".":
            raise ValueError("the image is not a file's name")
        own = (f"{folder}/{name}" for folder in own_folders)
        return next((path for path in own if self.finder.find(path).is_file()), name)

    def _add(
        self, name: str, photo: Photo, row: Row, columns: Columns, cells: dict[str, str]
    ) -> None:
        box, texts = columns.box(row), columns.phrases(row)
        if not texts and (box or not (columns.has_classes or self.exhaustive)):
            raise ValueError(f"the {'class' if columns.has_classes else 'phrase'} is empty")
        photo.size = photo.size or columns.photo_size(row, box)
        photo.lists_classes &= columns.has_classes and not cells["caption"]
        for text in texts:
            mention = photo.mentions.setdefault(
                (normalise(text), " ".join(cells["caption"].split())), Mention(text, 0)
            )
            is_first, mention.line = not mention.line, mention.line or row.line
            if not is_first and bool(box) != bool(mention.boxes):
                raise ValueError(
                    f"this row and line {mention.line} disagree on whether {text!r} is in {name}"
                )
            if box in mention.boxes or not (box or is_first):
                self.note("repeated rows, counted once")
            elif box:
                mention.boxes[box] = row.line
            if (category := normalise(cells["category"])) and category not in mention.categories:
                mention.categories.append(category)

    def _refuse_ambiguous_paths(self, photos: dict[str, Photo]) -> None:
        names: dict[Path, str] = {}
        for name, photo in photos.items():
            first = names.setdefault(self.finder.find(name), name)
            if first != name:
                raise CiteError(
                    f"{photo.place()}: {name} and {first} lead to the same file. "
                    "Write each photo's name one way."
                )


def _split(cells: dict[str, str], of_table: str) -> str:
    if "split" not in cells:
        return of_table
    if cells["split"].casefold() not in SPLIT_WORDS:
        raise ValueError(f"the split must be train, val or test, not {cells['split']!r}")
    return SPLIT_WORDS[cells["split"].casefold()]


def _require_agreement(name: str, first: Photo, here: Photo) -> None:
    for role in ("split", "group"):
        if getattr(first, role) != getattr(here, role):
            table = "" if first.table == here.table else f" of {first.table}"
            raise ValueError(
                f"{name} has the {role} {getattr(here, role)!r} here, "
                f"but {getattr(first, role)!r} on line {first.line}{table}"
            )


def _groups(photos: dict[str, Photo]) -> dict[str, str]:
    """By the file's own name, so that moving the folder does not reshuffle the splits.

    A later photo of that name, in another folder, goes by its whole path.
    """
    groups, taken = {}, set()
    for name, photo in photos.items():
        own = normalise(PurePosixPath(name).name)
        groups[name] = photo.group or original_of(normalise(name) if own in taken else own)
        taken.add(own)
    return groups
