"""Pascal VOC: an XML file for each photo, as the challenge and labelling tools lay them out."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cite.boxes import Size
from cite.datasets.base import DATASETS, Sample
from cite.datasets.files import numbered_lines, read_names
from cite.datasets.instances import sample_of, size_if_readable, without_suffix
from cite.datasets.label_files import (
    first_files,
    loose_path,
    pair_up,
    photos_among,
    with_folders,
)
from cite.datasets.splitting import SPLIT_WORDS, SelfSplitting, placed, split_of_folder
from cite.datasets.voc_files import Annotation, read_annotation, starts_as_annotation
from cite.errors import CiteError
from cite.folders import files_under, subfolders

LAYOUT = "Annotations/ and JPEGImages/, or an XML file beside each photo"
LABEL_MAP = "labelmap.txt"  # CVAT's, with lines of name:colour:parts:actions
LIST_FILE = re.compile(r"(?P<base>(.*/)?)ImageSets/Main/(?P<name>[^/]+)\.txt", re.IGNORECASE)
MASK_FOLDER = re.compile(r"(^|/)Segmentation\w*/")
LIST_NAMES = SPLIT_WORDS | {"trainval": "trainval", "default": ""}
NO_OBJECTS = Annotation("", None, [], 0)
OVERSHOOT = 1.05  # a box may reach this far past its photo through a slip of the hand


class Files(NamedTuple):
    labels: list[str]
    photos: list[str]
    lists: list[re.Match[str]]


class Entry(NamedTuple):
    split: str
    photo: str
    annotation: Annotation


@DATASETS.register("voc")
class Voc(SelfSplitting):
    @classmethod
    def recognises(cls, root: Path) -> bool:
        inner = subfolders(root)
        bases = [root, *(f for f in inner if split_of_folder(f.name) or f.name.startswith("VOC"))]
        if any((base / "Sentences").is_dir() for base in bases):  # Flickr30K Entities
            return False
        deep = [f for base in bases for f in subfolders(base) if _holds_annotations(f.name)]
        paths = [path for folder in (root, *inner) for path in first_files(folder, ".xml")]
        paths += [path for folder in deep for path in first_files(folder, ".xml", nested=True)]
        return any(map(starts_as_annotation, paths))

    def class_names(self) -> list[str]:
        path = self.root / LABEL_MAP
        lines = read_names(path) if path.is_file() else []
        kept = (line for line in lines if not line.startswith(("# label:", "background:0,0,0:")))
        return [line.rsplit(":", 3)[0] for line in kept]

    def sources(self) -> list[Path]:
        files = self._files()
        return [
            *with_folders(self.root, [*files.labels, *(found[0] for found in files.lists)]),
            *with_folders(self.photo_root, files.photos),
        ]

    def read(self) -> Iterator[tuple[str, Sample]]:
        entries = self._entries(self._files())
        return self.with_splits(
            [
                placed(entry.split, sample_of(self, entry.photo, size, entry.annotation.instances))
                for entry, size in zip(entries, self._sizes(entries), strict=True)
            ]
        )

    @property
    def photo_root(self) -> Path:
        return self.images or self.root

    def _files(self) -> Files:
        names = files_under(self.root)
        labels = [name for name in names if name.lower().endswith(".xml")]
        if not labels:
            raise self.wrong_root("has no XML files", LAYOUT)
        photos = photos_among(files_under(self.images) if self.images else names)
        lists = filter(None, map(LIST_FILE.fullmatch, names))
        return Files(
            labels,
            [photo for photo in photos if not MASK_FOLDER.search(photo)],
            [found for found in lists if found["name"].lower() in LIST_NAMES],
        )

    def _entries(self, files: Files) -> list[Entry]:
        labelled = self._labelled(files)
        if files.lists:
            entries = list(self._listed(files, labelled))
        else:
            entries = [
                Entry(_split_of(label, photo), photo, annotation)
                for label, (photo, annotation) in labelled.items()
                if photo
            ]
            self.note("XML files without a photo, left out", len(labelled) - len(entries))
        if not entries:
            problem = "has no XML file with a photo of the same name"
            raise self.wrong_root(problem, f"{LAYOUT}, or dataset.images to the photos' folder")
        unused = set(files.photos) - {entry.photo for entry in entries}
        unlisted = unused & {photo for photo, _ in labelled.values()}
        self.note("labelled photos outside every split", len(unlisted))
        self.note("photos without an XML file, left out", len(unused - unlisted))
        self.note(
            "objects without a box, left out",
            sum(entry.annotation.objects_without_box for entry in entries),
        )
        return entries

    def _labelled(self, files: Files) -> dict[str, tuple[str, Annotation]]:
        """Each XML file's photo, or "". Its own name counts before the one written in it."""
        pairs = pair_up(files.labels, files.photos)
        taken = {photo for found in pairs.values() for photo in found}
        spare = {loose_path(photo): photo for photo in files.photos if photo not in taken}
        labelled = {}
        for label in files.labels:
            if label not in pairs and not starts_as_annotation(self.root / label):
                continue
            annotation, found = read_annotation(self.root / label), pairs.get(label, [])
            if len(found) > 1:
                named = [p for p in found if posixpath.basename(p) == annotation.filename]
                if len(named) != 1:
                    raise CiteError(
                        f"{self.root / label} could label {' or '.join(found[:2])}. "
                        "Rename one photo."
                    )
                found = named
            written = loose_path(posixpath.join(posixpath.dirname(label), annotation.filename))
            labelled[label] = found[0] if found else spare.pop(written, ""), annotation
        return labelled

    def _listed(self, files: Files, labelled: dict[str, tuple[str, Annotation]]) -> Iterator[Entry]:
        labels = {loose_path(label): label for label in labelled}
        photos = {loose_path(photo): photo for photo in files.photos}
        for split, members in self._lists(files).items():
            for (base, name), place in members.items():
                usual, expected = f"{base}Annotations/{name}.xml", f"{base}JPEGImages/{name}.jpg"
                key = loose_path(usual)
                if label := usual if usual in labelled else labels.get(key):
                    photo, annotation = labelled[label]
                    yield Entry(split, photo or expected, annotation)
                elif key in photos:
                    self.note("listed photos without an XML file, taken as background")
                    yield Entry(split, photos[key], NO_OBJECTS)
                else:
                    raise CiteError(f"{place}: {name} has neither an XML file nor a photo.")

    def _lists(self, files: Files) -> dict[str, dict[tuple[str, str], str]]:
        """Each split's photos as (folder, name), with the line that lists them."""
        lists: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)
        labels = set(files.labels)
        for found in files.lists:
            path = self.root / found[0]
            for number, line in numbered_lines(path):
                base, name = found["base"], line.replace("\\", "/")
                if photos_among([name]) and f"{base}Annotations/{name}.xml" not in labels:
                    name = without_suffix(name)
                member = base, name
                lists[LIST_NAMES[found["name"].lower()]][member] = f"{path}, line {number}"
        # These two may repeat the others. What they add goes to the split that has no list.
        for general in ("trainval", ""):
            members = lists.pop(general, {})
            named = {member for others in lists.values() for member in others}
            if rest := {member: place for member, place in members.items() if member not in named}:
                is_val = general and "train" in lists and "val" not in lists
                lists["val" if is_val else "train" if general else ""] |= rest
        return lists

    def _sizes(self, entries: list[Entry]) -> list[Size | None]:
        """The size that each photo's boxes refer to.

        A stated size that is not the photo's is taken as stale, unless boxes show that the photos
        were changed after labelling: some fit the stated size and not the photo.
        """
        actual = [size_if_readable(self.photo_root / entry.photo) for entry in entries]
        differing = [
            (entry.annotation, stated, size)
            for entry, size in zip(entries, actual, strict=True)
            if (stated := entry.annotation.size) and size and stated != size
        ]
        if any(_fits(one, stated) and not _fits(one, size) for one, stated, size in differing):
            self.note("photos that were resized or turned after labelling", len(differing))
            return [e.annotation.size or size for e, size in zip(entries, actual, strict=True)]
        self.note("XML files with a stale size, where the photo's own is used", len(differing))
        return actual


def _split_of(label: str, photo: str) -> str:
    return split_of_folder(posixpath.dirname(label)) or split_of_folder(posixpath.dirname(photo))


def _fits(annotation: Annotation, size: Size) -> bool:
    width, height = (side * OVERSHOOT for side in size)
    return all(one.box[2] <= width and one.box[3] <= height for one in annotation.instances)


def _holds_annotations(folder: str) -> bool:
    return folder.lower() in ("annotations", "labels", "images")
