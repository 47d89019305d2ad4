"""ReferIt Game in its three layouts. The RefCLEF one is also that of RefCOCO, + and g."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from cite.boxes import Box, Size, from_inclusive, from_xywh
from cite.datasets.base import DATASETS, SPLITS, Dataset, Phrase, Published, Sample
from cite.datasets.files import expecting, numbered_lines, read_json, read_photo_list
from cite.datasets.pickles import load_plain_pickle
from cite.errors import CiteError, reason

MARKS = {"metadata": "referit_bbox.json", "refs": "instances.json", "raw": "RealGames.txt"}
SUBFOLDERS = ("", "metadata", "split", "ReferitData", "data/metadata", "data/split", "refclef")
LAYOUT = "referit_bbox.json (Hu et al.), instances.json and refs(*).p, or RealGames.txt and mask/"
PREFERRED_SPLITS = ("berkeley", "umd", "unc", "google")
PUBLISHED: Published = {
    "images": {"train": 9_000, "val": 1_000, "test": 10_000},
    "phrases": {"train": 54_134, "val": 5_842, "test": 60_105},
}


@DATASETS.register("referit")
class ReferIt(Dataset):
    layout: Literal["auto", "metadata", "refs", "raw"] = "auto"
    split_by: str | None = None  # refs: which refs(<split_by>).p; by default PREFERRED_SPLITS
    test_splits: list[str] | None = None  # refs: such as [testA]; by default all named test*

    photo_folders: ClassVar[tuple[str, ...]] = (
        *("images", "ImageCLEF/images", "saiapr_tc-12", "images/saiapr_tc-12", "train2014"),
        *("../images/saiapr_tc-12", "../images/mscoco/images/train2014", "../train2014"),
    )
    known_unreadable: ClassVar[frozenset[str]] = frozenset({"19579", "17975", "19575"})

    @classmethod
    def recognises(cls, root: Path) -> bool:
        marks = (MARKS["metadata"], MARKS["raw"], "refs(*).p")
        return any(any((root / folder).glob(mark)) for folder in SUBFOLDERS for mark in marks)

    def published_counts(self) -> Published:
        ours = self.chosen_layout != "refs" or "berkeley" in self._refs_file().name
        return PUBLISHED if ours else {}

    def photo_names(self, sample: Sample) -> list[str]:
        # The original archive keeps photo 8756 as 08/images/8756.jpg.
        nested = f"{sample.id[:-3]:0>2}/images/{sample.id}.jpg"
        return [sample.file, nested, sample.file.rpartition("/")[2]]

    @cached_property
    def chosen_layout(self) -> str:
        for layout, mark in MARKS.items():
            if self.layout in ("auto", layout) and self._find(mark):
                return layout
        raise self.wrong_root("has no ReferIt annotations", LAYOUT)

    def sources(self) -> list[Path]:
        if self.chosen_layout == "refs":
            return [self._need(MARKS["refs"]), self._refs_file()]
        lists = [self._find(f"referit_{split}_imlist.txt") for split in SPLITS]
        if self.chosen_layout == "raw":
            files = [self._need(MARKS["raw"]), *sorted(self._need("mask").glob("*.mat"))]
        else:
            files = sorted(self._need(MARKS["metadata"]).parent.glob("referit_*.json"))
        return files + [path for path in lists if path]

    def read(self) -> Iterator[tuple[str, Sample]]:
        if self.chosen_layout != "refs" and (self.split_by or self.test_splits):
            raise CiteError("dataset.split_by and test_splits are for the layout with refs(*).p.")
        return {"metadata": self._metadata, "raw": self._raw, "refs": self._refs}[
            self.chosen_layout
        ]()

    def _metadata(self) -> Iterator[tuple[str, Sample]]:
        box_file, size_file = self._need(MARKS["metadata"]), self._need("referit_imsize.json")
        boxes, sizes = read_json(box_file), read_json(size_file)
        for split in SPLITS:
            if not (path := self._find(f"referit_query_{split}.json")):
                continue
            listed = self._find(f"referit_{split}_imlist.txt")
            photos: dict[str, list[Phrase]] = {
                photo: [] for photo in (read_photo_list(listed) if listed else ())
            }
            with expecting(path):
                queries = list(read_json(path).items())
            for region, texts in queries:
                with expecting(f"{box_file}, region {region}"):
                    box = from_inclusive(boxes[region], origin=0)
                if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
                    raise CiteError(f"{path}, region {region}: expected a list of phrases.")
                photos.setdefault(region.partition("_")[0], []).extend(
                    Phrase(text, [box]) for text in texts
                )
            for photo, phrases in photos.items():
                with expecting(size_file):
                    width, height = map(int, sizes[f"{photo}.jpg"])
                yield split, Sample(photo, f"{photo}.jpg", (width, height), self.with_text(phrases))

    def _raw(self) -> Iterator[tuple[str, Sample]]:
        games, masks = self._need(MARKS["raw"]), self._need("mask")
        described: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        # Players typed in their own encodings, and a stray byte should not stop the whole set.
        for number, line in numbered_lines(games, errors="replace"):
            name, _, rest = line.partition("~")
            fields, region = rest.rsplit("~", 2), name.removesuffix(".jpg")
            if len(fields) != 3 or "_" not in region:
                raise CiteError(f"{games}, line {number}: expected IMAGE_REGION.jpg~phrase~x~y.")
            self.note("phrases with a byte that is not UTF-8", "\ufffd" in fields[0])
            described[region.partition("_")[0]][region].append(fields[0])
        unlisted = set(described)
        for split in SPLITS:
            for photo in read_photo_list(self._need(f"referit_{split}_imlist.txt")):
                unlisted.discard(photo)
                size, phrases = None, []
                for region, texts in described.get(photo, {}).items():
                    box, size = _read_mask(masks / f"{region}.mat")
                    phrases += [Phrase(text, [box]) for text in texts]
                yield split, Sample(photo, f"{photo}.jpg", size, self.with_text(phrases))
        self.note("photos outside every split", len(unlisted))

    def _refs(self) -> Iterator[tuple[str, Sample]]:
        instance_file, refs_file = self.sources()
        with expecting(instance_file):
            instances = read_json(instance_file)
            images = {image["id"]: image for image in instances["images"]}
            objects = {item["id"]: item for item in instances["annotations"]}
            kinds = {
                kind["id"]: kind.get("supercategory") for kind in instances.get("categories", ())
            }
        phrases: dict[tuple[str, int], list[Phrase]] = defaultdict(list)
        found = set()
        with expecting(f"{refs_file} with {instance_file.name}"):
            for ref in load_plain_pickle(refs_file):
                found.add(name := ref["split"])
                tested = name in self.test_splits if self.test_splits else name.startswith("test")
                if not tested and name not in ("train", "val"):
                    self.note(
                        f"phrases of the split {name}, which is not in use", len(ref["sentences"])
                    )
                    continue
                box, kind = (
                    from_xywh(objects[ref["ann_id"]]["bbox"]),
                    kinds.get(ref.get("category_id")),
                )
                phrases["test" if tested else name, ref["image_id"]] += [
                    Phrase(
                        sentence["sent"] or sentence.get("raw", ""), [box], [kind] if kind else []
                    )
                    for sentence in ref["sentences"]
                ]
            if unknown := set(self.test_splits or ()) - found:
                raise CiteError(
                    f"{refs_file} has no split {min(unknown)}; it has {', '.join(sorted(found))}."
                )
            for (split, photo), described in phrases.items():
                image = images[photo]
                size = int(image["width"]), int(image["height"])
                yield (
                    split,
                    Sample(
                        Path(image["file_name"]).stem,
                        image["file_name"],
                        size,
                        self.with_text(described),
                    ),
                )

    def _refs_file(self) -> Path:
        names = [f"refs({by}).p" for by in ([self.split_by] if self.split_by else PREFERRED_SPLITS)]
        return next(filter(None, map(self._find, names)), None) or self._need(names[0])

    def _find(self, name: str) -> Path | None:
        paths = (self.root / folder / name for folder in SUBFOLDERS)
        return next((path for path in paths if path.exists()), None)

    def _need(self, name: str) -> Path:
        if path := self._find(name):
            return path
        raise self.wrong_root(f"has no {name}", LAYOUT)


def _read_mask(path: Path) -> tuple[Box, Size]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        with expecting(path):
            mask = loadmat(str(path))["segimg_t"]
            rows, columns = np.nonzero(mask == 0)  # the region is where the mask is zero
            corners = columns.min(), rows.min(), columns.max(), rows.max()
    except (OSError, MatReadError, zlib.error) as error:
        raise CiteError(f"Cannot read the mask {path}: {reason(error)}.") from error
    return from_inclusive(corners, origin=0), (mask.shape[1], mask.shape[0])
