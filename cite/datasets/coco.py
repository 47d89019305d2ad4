"""COCO-format files: MDETR-style grounding files, and plain COCO with category names as phrases."""

import io
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from cite.boxes import Box, from_xywh
from cite.datasets.base import DATASETS, SPLITS, Phrase, Sample
from cite.datasets.coco_files import (
    PhotoPlaces,
    files_by_split,
    photo_places,
    starts_as_coco,
    unsplit_files,
)
from cite.datasets.files import expecting, read_json, stream_json_list
from cite.datasets.instances import size_if_readable, stated_size
from cite.datasets.splitting import Placed, SelfSplitting, original_of, placed
from cite.datasets.units import check_units, in_pixels
from cite.errors import CiteError, first_few

log = logging.getLogger(__name__)

LAYOUT = "annotations/instances_train*.json, or name the files with dataset.train, val and test"
# MDETR's files mark only the head word of these sets' captions.
REFERRING_SETS = ("refcoco", "refcoco+", "refcocog")


@DATASETS.register("coco")
class Coco(SelfSplitting):
    train: Path | None = None  # annotation files, relative to the root; by default found by name
    val: Path | None = None
    test: Path | None = None
    merge: bool | None = None  # by default, a caption's phrases are merged and categories are not
    units: Literal["pixels", "fractions"] = "pixels"  # fractions of the photo's sides

    @classmethod
    def recognises(cls, root: Path) -> bool:
        by_split = chain(*files_by_split(root).values())
        return any(map(starts_as_coco, by_split)) or bool(unsplit_files(root))

    @cached_property
    def files(self) -> dict[str, Path]:
        """By split. A labelling tool's one file, which names no split, is under ""."""
        files = {split: self.root / path for split in SPLITS if (path := getattr(self, split))}
        named = {path.resolve() for path in files.values()}
        for split, found in files_by_split(self.root).items():
            paths = [path for path in found if path.resolve() not in named]
            paths = list(filter(starts_as_coco, paths)) or ([] if named else paths)
            if split in files or not paths:
                continue
            if len(paths) == 1:
                files[split] = paths[0]
            elif named and not self.train:  # an evaluation needs only the file that it names
                log.info(f"Several files could be the {split} split, so it is left out.")
            else:
                raise CiteError(
                    f"Several files could be the {split} split: {first_few(paths)}. "
                    f"Choose with dataset.{split}=FILE."
                )
        if named or any(map(starts_as_coco, files.values())):
            return files
        if len(unsplit := unsplit_files(self.root)) > 1:
            raise CiteError(
                f"Several files could hold the labels: {first_few(unsplit)}. "
                "Choose with dataset.train=FILE."
            )
        if not (unsplit or files):
            raise self.wrong_root("has no COCO annotation files", LAYOUT)
        return {"": unsplit[0]} if unsplit else files

    @cached_property
    def folders(self) -> list[Path]:
        base = self.images or self.root
        return [base / folder for folder in photo_places(base)]

    def class_names(self) -> list[str]:
        path = self.files.get("train") or next(iter(self.files.values()))
        with expecting(path):
            if any("caption" in image for image in islice(stream_json_list(path, "images"), 1)):
                return []
            entries = sorted(stream_json_list(path, "categories"), key=lambda e: _order(e["id"]))
            # Roboflow lists the project as category 0, the supercategory of the real ones.
            if entries and (entries[0]["id"], entries[0].get("supercategory")) == (0, "none"):
                project, *others = entries
                if any(entry.get("supercategory") == project["name"] for entry in others):
                    entries = others
            return list(dict.fromkeys(str(entry["name"]) for entry in entries))

    def sources(self) -> list[Path]:
        # A folder's date changes when photos arrive, and `read` looks for them there.
        return [*self.files.values(), *self.folders[1:]]

    def read(self) -> Iterator[tuple[str, Sample]]:
        photos = []
        for split, path in self.files.items():
            with expecting(path):
                samples = self._samples(path, split)
            # Saved models know the val photos of a train file, drawn without regard to objects.
            photos += [
                Placed(split, sample, original_of(sample.id)) if split else placed("", sample)
                for sample in samples
            ]
        return self.with_splits(photos)

    def _samples(self, path: Path, split: str) -> list[Sample]:
        coco = _load(path)
        if coco.anns:
            boxes = (
                (f"{path}, annotation {key}", from_xywh(entry["bbox"]))
                for key, entry in coco.anns.items()
                if len(entry.get("bbox") or ()) == 4
            )
            check_units(boxes, self.units)
        categories = {str(key): entry for key, entry in coco.cats.items()}
        if split:  # the published sets write traffic_light; a tool's export keeps its user's words
            categories = {key: _with_spaces(entry) for key, entry in categories.items()}
        names = {image["file_name"].replace("\\", "/") for image in coco.imgs.values()}
        places = PhotoPlaces(self.images or self.root, path, split, names)
        samples: dict[str, Sample] = {}
        for image in coco.imgs.values():
            name = image["file_name"].replace("\\", "/")
            with expecting(f"{path}, image {image['id']}"):
                if name not in samples:  # a grounding file has an entry for each caption
                    photo = name.rpartition(".")[0] or name
                    samples[name] = Sample(
                        photo, places.find(name), stated_size(image), [], "caption" not in image
                    )
                samples[name] = self._add(
                    samples[name], image, coco.imgToAnns[image["id"]], categories
                )
        if self.units == "fractions":
            return [
                in_pixels(sample, sample.size or size_if_readable(self.photo_path(sample)))
                for sample in samples.values()
            ]
        return list(samples.values())

    def _add(
        self,
        sample: Sample,
        image: dict[str, Any],
        annotations: list[dict[str, Any]],
        categories: dict[str, Any],
    ) -> Sample:
        crowds = []
        if "caption" not in image:
            phrases = self._objects(categories, annotations)
            crowds = [
                (_category(categories, entry)["name"], from_xywh(entry["bbox"]))
                for entry in annotations
                if entry.get("iscrowd")
            ]
        elif image.get("dataset_name") in REFERRING_SETS:
            boxes = [from_xywh(entry["bbox"]) for entry in annotations]
            phrases = [Phrase(image["caption"], boxes, merged=self.merge is not False)]
        else:
            phrases = self._mentions(image["caption"], annotations)
        return sample._replace(
            phrases=[*sample.phrases, *self.with_text(phrases)], ignored=[*sample.ignored, *crowds]
        )

    def _mentions(self, caption: str, annotations: list[dict[str, Any]]) -> list[Phrase]:
        boxes: dict[tuple[int, int], list[Box]] = defaultdict(list)
        for annotation in annotations:
            spans = _join_neighbours(caption, annotation["tokens_positive"])
            self.note("boxes that no words refer to", not spans)
            for span in spans:
                boxes[span].append(from_xywh(annotation["bbox"]))
        merged = self.merge is not False
        return [
            Phrase(caption[start:end], found, (), caption, merged)
            for (start, end), found in sorted(boxes.items())
        ]

    def _objects(
        self, categories: dict[str, Any], annotations: list[dict[str, Any]]
    ) -> list[Phrase]:
        boxes = defaultdict(list)
        for annotation in annotations:  # a crowd's box is one more right answer
            boxes[str(_category(categories, annotation)["id"])].append(
                from_xywh(annotation["bbox"])
            )
        phrases = []
        for key in sorted(boxes, key=_order):
            entry = categories[key]
            group = entry.get("supercategory") or entry["name"]
            phrases.append(Phrase(entry["name"], boxes[key], [group], "", bool(self.merge)))
        return phrases


def _load(path: Path) -> Any:
    from pycocotools.coco import COCO

    coco = COCO()
    coco.dataset = read_json(path)
    with redirect_stdout(io.StringIO()):  # it reports on standard output
        coco.createIndex()
    if len(coco.imgs) != len(coco.dataset["images"]):
        raise CiteError(f"{path}: two images have the same id.")
    if strays := [photo for photo in coco.imgToAnns if photo not in coco.imgs]:
        raise CiteError(
            f"{path}: annotations name image ids that are not listed: {first_few(strays)}."
        )
    return coco


def _category(categories: dict[str, Any], annotation: dict[str, Any]) -> dict[str, Any]:
    """Ids are compared as text, since merged files mix 3 and "3"."""
    if (key := str(annotation["category_id"])) not in categories:
        raise ValueError(f"category {key} is not listed")
    return categories[key]


def _with_spaces(entry: dict[str, Any]) -> dict[str, Any]:
    group = entry.get("supercategory") or entry["name"]
    return entry | {"name": entry["name"].replace("_", " "), "supercategory": group}


def _order(category: object) -> tuple[float, str]:
    text = str(category)
    return int(text) if text.removeprefix("-").isdecimal() else float("inf"), text


def _join_neighbours(caption: str, spans: list[list[int]]) -> list[tuple[int, int]]:
    """A box's character spans are separate phrases, unless only spaces lie between them."""
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if not 0 <= start < end <= len(caption):
            raise ValueError(
                f"the span {[start, end]} is not in a caption of {len(caption)} characters"
            )
        if joined and not caption[joined[-1][1] : start].strip():
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined
