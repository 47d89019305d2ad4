"""COCO-format files: MDETR-style grounding files, and plain COCO with category names as phrases."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import Field

from cite.boxes import Box, from_xywh
from cite.datasets.base import DATASETS, SPLITS, Dataset, Phrase, Sample
from cite.datasets.files import expecting, read_json
from cite.datasets.splitting import SPLIT_WORDS, hold_out
from cite.errors import CiteError, first_few
from cite.words import split_words

LAYOUT = "annotations/instances_train*.json, or name the files with dataset.train, val and test"
NOT_BOXES = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")
FIRST_KEY = re.compile(rb'"(images|annotations|categories|licenses|info)"\s*:')
HEADER_BYTES = 1 << 13


@DATASETS.register("coco")
class Coco(Dataset):
    train: Path | None = None  # annotation files, relative to the root; by default found by name
    val: Path | None = None
    test: Path | None = None
    merge: bool | None = None  # by default, a caption's phrases are merged and categories are not
    val_fraction: float = Field(default=0.1, gt=0, lt=1)  # of train, if there is no val file

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return any(map(_starts_as_coco, chain(*_files_by_split(root).values())))

    @cached_property
    def files(self) -> dict[str, Path]:
        named = {split: self.root / path for split in SPLITS if (path := getattr(self, split))}
        if named:
            return named
        found = _files_by_split(self.root)
        for split, paths in found.items():
            if len(paths) > 1:
                raise CiteError(
                    f"Several files could be the {split} split: {first_few(paths)}. "
                    f"Choose with dataset.{split}=FILE."
                )
        if not found:
            raise self.wrong_root("has no COCO annotation files", LAYOUT)
        return {split: paths[0] for split, paths in found.items()}

    def photo_places(self) -> list[str]:
        """The root, and its folders: `train2017`, `images`, `images/train`, and the like."""
        base = self.images or self.root
        folders = [*base.glob("*/"), *base.glob("images/*/")]
        return ["", *sorted(str(folder.relative_to(base)) for folder in folders)]

    @cached_property
    def folders(self) -> list[Path]:
        return [(self.images or self.root) / folder for folder in self.photo_places()]

    def sources(self) -> list[Path]:
        # A folder's date changes when photos arrive, and `read` looks for them there.
        return [*self.files.values(), *self.folders[1:]]

    def read(self) -> Iterator[tuple[str, Sample]]:
        for split, path in self.files.items():
            with expecting(path):
                samples = self._samples(path, split)
            splits = {}
            if split == "train" and "val" not in self.files:
                splits = hold_out((s.id for s in samples), {"val": self.val_fraction}, self.seed)
                self.note(
                    "train photos set aside as val, which has no file",
                    list(splits.values()).count("val"),
                )
            yield from ((splits.get(sample.id, split), sample) for sample in samples)

    def _samples(self, path: Path, split: str) -> list[Sample]:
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
        # Exports often number each split's photos from 1, in a folder named for the split.
        own_folders = [
            folder for folder in self.photo_places() if split in _splits_named_in(folder)
        ]
        base = self.images or self.root
        samples: dict[str, Sample] = {}
        for image in coco.imgs.values():
            name = image["file_name"].replace("\\", "/")
            with expecting(f"{path}, image {image['id']}"):
                if name not in samples:  # a grounding file has an entry for each caption
                    file = next(
                        (f"{f}/{name}" for f in own_folders if (base / f / name).exists()), name
                    )
                    size = int(float(image["width"])), int(float(image["height"]))
                    photo = name.rpartition(".")[0] or name
                    samples[name] = Sample(photo, file, size, [], "caption" not in image)
                annotations = coco.imgToAnns[image["id"]]
                grounded = "caption" in image
                phrases = (
                    self._mentions(image["caption"], annotations)
                    if grounded
                    else self._objects(coco.cats, annotations)
                )
                crowds = [
                    (_category_name(coco.cats[entry["category_id"]]), from_xywh(entry["bbox"]))
                    for entry in annotations
                    if entry.get("iscrowd") and not grounded
                ]
                samples[name] = samples[name]._replace(
                    phrases=[*samples[name].phrases, *self.with_text(phrases)],
                    ignored=[*samples[name].ignored, *crowds],
                )
        return list(samples.values())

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
        self, categories: dict[int, Any], annotations: list[dict[str, Any]]
    ) -> list[Phrase]:
        boxes = defaultdict(list)
        for annotation in annotations:  # a crowd's box is one more right answer
            boxes[annotation["category_id"]].append(from_xywh(annotation["bbox"]))
        phrases = []
        for category, found in sorted(boxes.items()):
            entry = categories[category]
            group = entry.get("supercategory") or entry["name"]
            phrases.append(Phrase(_category_name(entry), found, [group], "", bool(self.merge)))
        return phrases


def _category_name(entry: dict[str, Any]) -> str:
    return entry["name"].replace("_", " ")


def _files_by_split(root: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in sorted([*root.glob("*.json"), *root.glob("*/*.json")]):
        splits = _splits_named_in(str(path.relative_to(root)))
        if len(splits) == 1 and not path.name.startswith((".", *NOT_BOXES)):
            found[splits.pop()].append(path)
    return found


def _starts_as_coco(path: Path) -> bool:
    with path.open("rb") as file:
        return FIRST_KEY.search(file.read(HEADER_BYTES)) is not None


def _splits_named_in(path: str) -> set[str]:
    words = (word.rstrip("0123456789") for word in split_words(path))
    return {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}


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
