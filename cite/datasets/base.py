"""The sample record, and what a reader must provide."""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic import Field, PositiveInt, PrivateAttr, field_validator

from cite.boxes import Box, Size, enclose
from cite.errors import CiteError
from cite.registry import Component, Registry, load_installed_plugins

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")

Published = dict[str, dict[str, int]]  # "images" or "phrases" -> split -> count


class Phrase(NamedTuple):
    text: str
    boxes: Sequence[Box]  # none: the phrase is absent from the photo
    categories: Sequence[str] = ()
    caption: str = ""  # the sentence that the phrase comes from
    merged: bool = True  # one answer encloses all boxes; otherwise each box is an answer

    @property
    def targets(self) -> Sequence[Box]:
        return [enclose(self.boxes)] if self.merged and len(self.boxes) > 1 else self.boxes


class Sample(NamedTuple):
    """A photo and all its phrases."""

    id: str
    file: str  # relative to one of the data set's photo folders
    size: Size | None  # the size that the boxes refer to, if the annotations give it
    phrases: Sequence[Phrase]
    exhaustive: bool = False  # whether the labels list all its objects, as COCO's categories do
    # Regions such as crowds, each with its phrase. Where instances are counted, they count
    # neither way.
    ignored: Sequence[tuple[str, Box]] = ()
    origin: str = ""  # in a mixture, the name of its data set


class Dataset(Component):
    root: Path
    images: Path | None = None  # the photos' folder, if it is not where the layout puts it
    skip_missing: bool = False
    skip_unreadable: bool = False
    train_photos: PositiveInt | None = None  # train on a seeded sample of this many photos
    train_fraction: float = Field(default=1.0, gt=0, le=1)  # or on this share of them
    seed: int = Field(default=0, ge=0)  # for that sample, and a split that the files do not give

    photo_folders: ClassVar[tuple[str, ...]] = ("",)
    # Photos that are broken in the archive that everybody has; a run gets past them.
    known_unreadable: ClassVar[frozenset[str]] = frozenset()
    published: ClassVar[Published] = {}
    has_photos: ClassVar[bool] = True  # if not, `feature_reader` gives finished features
    splits_with_answers: ClassVar[tuple[str, ...]] = ()  # whose stored boxes include the targets

    _notes: Counter[str] = PrivateAttr(default_factory=Counter)

    @field_validator("root", "images")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and path.expanduser()

    @abstractmethod
    def sources(self) -> Iterable[Path]:
        """Every file that `read` depends on. The index is rebuilt when one changes."""

    @abstractmethod
    def read(self) -> Iterator[tuple[str, Sample]]:
        """Yield (split, sample), once for each photo of each split."""

    @classmethod
    def recognises(cls, root: Path) -> bool:
        """Whether a folder is in this format. It may look at names and a file's start, no more."""
        return False

    def class_names(self) -> list[str]:
        """The classes that the files declare, in their own order and spelling. Needs no `read`."""
        return []

    def feature_reader(self, split: str) -> Any:
        """A `cite.features.source.FeatureReader`, for a data set without photos."""
        raise NotImplementedError

    def members(self) -> dict[str, Member]:
        """The data sets that the samples come from, by their `origin`."""
        return {"": Member(self, 1.0)}

    def owner(self, sample: Sample) -> Dataset:
        return self.members()[sample.origin].dataset

    @property
    def label(self) -> str:
        """For messages."""
        return str(self.root)

    def published_counts(self) -> Published:
        return self.published

    def with_text(self, phrases: Sequence[Phrase]) -> list[Phrase]:
        kept = [phrase for phrase in phrases if phrase.text.strip()]
        self.note("empty phrases, left out", len(phrases) - len(kept))
        return kept

    def note(self, what: str, count: int = 1) -> None:
        """Count something that `read` leaves out or alters, so that it is reported."""
        if count:
            self._notes[what] += count

    def take_notes(self) -> dict[str, int]:
        notes, self._notes = self._notes, Counter()
        return dict(notes)

    @cached_property
    def folders(self) -> list[Path]:
        if self.images:
            return [self.images, *(self.images / folder for folder in self.photo_folders)]
        return [self.root / folder for folder in self.photo_folders]

    def photo_names(self, sample: Sample) -> list[str]:
        """The names to look for in each folder."""
        return [sample.file]

    def photo_path(self, sample: Sample) -> Path:
        """Where the photo is or, if it is missing, where it was expected."""
        paths = (folder / name for name in self.photo_names(sample) for folder in self.folders)
        return next(filter(Path.is_file, paths), self.folders[0] / sample.file)

    def require(self, *names: str, layout: str) -> None:
        """Stop unless the root holds all of `names`."""
        absent = [name for name in names if not (self.root / name).exists()]
        if absent:
            raise self.wrong_root(f"has no {absent[0]}", layout)

    def wrong_root(self, problem: str, layout: str) -> CiteError:
        problem = problem if self.root.exists() else "does not exist"
        return CiteError(f"{self.root} {problem}. Set dataset.root to a folder with {layout}.")


class Member(NamedTuple):
    dataset: Dataset
    weight: float  # how often an epoch has each of its train photos


DATASETS: Registry[Dataset] = Registry("dataset")


def recognise(root: Path, setting: str = "dataset") -> str:
    """The name of the one format that a folder is in."""
    load_installed_plugins()
    root = root.expanduser()
    if not root.exists():
        raise CiteError(f"{root} does not exist. Give the folder of a data set.")
    names = [name for name, kind in DATASETS.classes.items() if kind.recognises(root)]
    if len(names) > 1:
        choices = " or ".join(f"{setting}={name}" for name in names)
        raise CiteError(f"{root} could be read in several formats. Choose with {choices}.")
    if not names:
        raise CiteError(
            f"{root} is in no format that CITE recognises. Photos need labels beside them, such "
            "as a CSV with the columns image,phrase,x0,y0,x1,y1, or a COCO, YOLO or Pascal VOC "
            f"export. If the labels are there, name their format, as in {setting}=coco, to learn "
            "what is missing."
        )
    log.info(f"{root} is in the format {names[0]}")
    return names[0]
