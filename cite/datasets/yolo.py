"""YOLO's text labels, as Ultralytics, Darknet and labelling tools lay them out."""

import os
import posixpath
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pydantic import model_validator

from cite.datasets.base import DATASETS, Sample
from cite.datasets.files import numbered_lines, read_names, read_start
from cite.datasets.instances import sample_of, size_if_readable
from cite.datasets.label_files import (
    first_files,
    pair_up,
    photos_among,
    with_folders,
)
from cite.datasets.splitting import SPLIT_WORDS, SelfSplitting, placed, split_of_folder
from cite.datasets.yolo_files import (
    YAML_SUFFIXES,
    Description,
    read_description,
    read_instances,
    starts_as_description,
    starts_as_labels,
)
from cite.errors import CiteError, first_few
from cite.folders import files_under, subfolders
from cite.images import SUFFIXES

LAYOUT = "images/, labels/ and a data.yaml or classes.txt"
NAME_LISTS = ("classes.txt", "*.names", "_darknet.labels")


class Layout(NamedTuple):
    description: Description
    photos: list[tuple[str, str]]  # each with its split, which may be empty
    labels: dict[str, str]  # by photo
    other_sources: list[Path]
    notes: dict[str, int]


@DATASETS.register("yolo")
class Yolo(SelfSplitting):
    file: Path | None = None  # the YAML, relative to the root; by default the one with `names`

    @model_validator(mode="before")
    @classmethod
    def _accept_the_yaml_as_root(cls, values: Any) -> Any:
        root = Path(str(values.get("root", "")))
        if root.suffix in YAML_SUFFIXES and root.expanduser().is_file():
            return {**values, "root": root.parent, "file": root.name}
        return values

    @classmethod
    def recognises(cls, root: Path) -> bool:
        if root.is_file():
            return root.suffix in YAML_SUFFIXES
        folders = [root, *subfolders(root)]
        bases = [folder for folder in folders if folder == root or split_of_folder(folder.name)]
        apart = [p for base in bases for p in first_files(base / "labels", ".txt", nested=True)]
        near = [path for folder in folders for path in first_files(folder, ".txt")]
        if naming := [*_descriptions_in(root), *_name_lists_in(root)]:
            near = [path for path in near if path not in naming]
            return bool(apart) or any(starts_as_labels(p) or _has_photo(p) for p in near)
        return any(map(starts_as_labels, [*apart, *filter(_has_photo, near)]))

    def class_names(self) -> list[str]:
        return list(dict.fromkeys(self._describe()[0].names.values()))

    def sources(self) -> list[Path]:
        layout = self._layout()
        return [
            *layout.other_sources,
            *with_folders(self.root, layout.labels.values()),
            # The photos' sizes go into the boxes.
            *with_folders(self.photo_root, [photo for _, photo in layout.photos]),
        ]

    def read(self) -> Iterator[tuple[str, Sample]]:
        layout, photos = self._layout(), []
        for what, count in layout.notes.items():
            self.note(what, count)
        for split, photo in layout.photos:
            size, label = size_if_readable(self.photo_root / photo), layout.labels.get(photo)
            self.note("photos without a label file, taken as background", label is None)
            instances = (
                read_instances(self.root / label, layout.description, size or (1, 1))
                if label
                else ()
            )
            photos.append(placed(split, sample_of(self, photo, size, instances)))
        return self.with_splits(photos)

    @property
    def photo_root(self) -> Path:
        return self.images or self.root

    def _describe(self) -> tuple[Description, list[Path]]:
        """What the data set says about itself, and the file that says it."""
        found = [self.root / self.file] if self.file else _descriptions_in(self.root)
        found = [path for path in found if path.stem == "data"] or found
        if len(found) > 1:
            raise CiteError(
                f"{self.root} has several YAML files with names: "
                f"{first_few([path.name for path in found])}. Choose with dataset.file=NAME."
            )
        if found:
            return read_description(found[0]), found
        lists = _name_lists_in(self.root)
        names = read_names(lists[0]) if lists else []
        for other in lists[1:]:
            if read_names(other) != names:
                raise CiteError(f"{lists[0]} and {other} list different classes. Remove one.")
        splits = {
            SPLIT_WORDS[path.stem.lower()]: [path.name]
            for path in sorted(self.root.glob("*.txt"))
            if path.stem.lower() in SPLIT_WORDS and _lists_photos(path)
        }
        return Description(dict(enumerate(names)), splits), lists

    def _layout(self) -> Layout:
        description, sources = self._describe()
        declared, lists, absent = self._declared(description)
        sources = [*sources, *lists]
        files = files_under(self.root)
        found = photos_among(files_under(self.images) if self.images else files)
        listed = dict.fromkeys(photo for photos in declared.values() for photo in photos)
        not_labels = {_relative(path, self.root) for path in sources}
        texts = [name for name in files if name.lower().endswith(".txt") and name not in not_labels]
        texts += filter(None, map(_label_outside, listed))
        labels = self._labels(list(dict.fromkeys(texts)), list(listed | dict.fromkeys(found)))
        if not labels:
            problem = "has no label file with a photo of the same name"
            raise self.wrong_root(problem, f"{LAYOUT}, or dataset.images to the photos' folder")

        photos = [(split, photo) for split, names in declared.items() for photo in names]
        # Beside those declared, a folder may hold a split that the YAML leaves out.
        homes = {_home(photo) for photo in labels}
        for photo in found:
            split = split_of_folder(posixpath.dirname(photo))
            is_wanted = not declared or (split and split not in declared)
            if is_wanted and photo not in listed and _home(photo) in homes:
                photos.append((split, photo))
        orphans = set(texts) - set(labels.values())
        notes = {
            "label files without a photo, left out": sum(
                starts_as_labels(self.root / name) for name in orphans
            ),
            "labelled photos outside every split": len(labels.keys() - {p for _, p in photos}),
            **{f"path of the YAML that does not exist ({place})": 1 for place in absent},
            "data set without class names, whose classes go by number": not description.names,
        }
        return Layout(description, photos, labels, sources, notes)

    def _labels(self, texts: list[str], photos: list[str]) -> dict[str, str]:
        labels = {}
        for label, found in pair_up(texts, photos).items():
            if len(found) > 1:
                raise CiteError(
                    f"{self.root / label} could label {' or '.join(found[:2])}. Rename one photo."
                )
            labels[found[0]] = label
        return labels

    def _declared(
        self, description: Description
    ) -> tuple[dict[str, list[str]], list[Path], list[str]]:
        """Each declared split's photos; the files that list them; the paths that lead nowhere."""
        declared, lists, absent = {}, [], []
        bases = [self.root, self.root / description.base]
        for split, places in description.splits.items():
            paths: list[Path] = []
            for place in places:
                is_list = place.lower().endswith(".txt")
                path = _locate(place, bases if is_list or not self.images else [self.images])
                if path is None:
                    absent.append(place)
                elif is_list:
                    lists.append(path)
                    paths += self._listed_in(path)
                else:
                    paths += [path / name for name in photos_among(files_under(path))]
            if paths:
                declared[split] = list(dict.fromkeys(_relative(p, self.photo_root) for p in paths))
        for split in ("val", "test"):  # Ultralytics needs a val, so people repeat train there
            if split in declared and set(declared[split]) == set(declared.get("train", ())):
                del declared[split]
        return declared, lists, absent

    def _listed_in(self, path: Path) -> Iterator[Path]:
        bases = [self.images] if self.images else [path.parent, self.root]
        for _, line in numbered_lines(path):
            found = _locate(line, bases, is_photo=True)
            yield found or bases[0] / line.replace("\\", "/")


def _locate(place: str, bases: list[Path], is_photo: bool = False) -> Path | None:
    """Find a path that may come from another computer. The data set's own files come first."""
    parts = PurePosixPath(place.replace("\\", "/")).parts
    # Roboflow writes ../train/images for a folder that lies beside the YAML.
    ends = [[part for part in parts if part != ".."], parts]
    for start in range(1, len(parts)):
        if is_photo or not split_of_folder(parts[start - 1]):  # or val/images could become images
            ends.append(parts[start:])
    paths = (base.joinpath(*end) for end in ends for base in bases)
    return next(filter(os.path.exists, paths), None)


def _relative(path: Path, base: Path) -> str:
    """Its name under `base` or, if it lies elsewhere, its whole path."""
    path, base = (Path(os.path.normpath(one.absolute())) for one in (path, base))
    return (path.relative_to(base) if path.is_relative_to(base) else path).as_posix()


def _label_outside(photo: str) -> str | None:
    """The label file of a photo that lies outside the root."""
    if not Path(photo).is_absolute():
        return None
    names = (photo, "/labels/".join(photo.rsplit("/images/", 1)))
    labels = (Path(name).with_suffix(".txt") for name in names)
    return next((label.as_posix() for label in labels if label.is_file()), None)


def _home(photo: str) -> str:
    """The folder whose photos go together, with or without labels. Plots and copies lie apart."""
    folders = photo.split("/")[:-1]
    if "images" in folders and (split_of_folder(folders[0]) or folders[0] == "images"):
        return "images"
    return "/".join(folders)


def _has_photo(label: Path) -> bool:
    return any(label.with_suffix(s).exists() for end in SUFFIXES for s in (end, end.upper()))


def _lists_photos(path: Path) -> bool:
    return bool(photos_among(read_start(path).strip().splitlines()[:1]))


def _descriptions_in(root: Path) -> list[Path]:
    paths = (path for suffix in YAML_SUFFIXES for path in sorted(root.glob(f"[!.]*{suffix}")))
    return list(filter(starts_as_description, paths))


def _name_lists_in(root: Path) -> list[Path]:
    """Those nearest to the root."""
    for depth in ("", "*/", "labels/*/", "*/labels/"):
        paths = (path for name in NAME_LISTS for path in sorted(root.glob(depth + name)))
        if found := [path for path in paths if not path.name.startswith(".")]:
            return found
    return []
