"""Flickr30K Entities."""

import math
import re
import xml.etree.ElementTree as ET
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import ClassVar

from cite.boxes import Box, Size, from_inclusive
from cite.datasets.base import DATASETS, SPLITS, Dataset, Phrase, Published, Sample
from cite.datasets.files import numbered_lines, read_photo_list, read_text
from cite.errors import CiteError
from cite.folders import entries

MENTION = re.compile(
    r"\[/EN#(?P<chain>\d+)/(?P<types>[^\s\]]+)\s+(?P<words>[^\[\]]*[^\s\[\]])\s*\]"
)
LAYOUT = "Sentences/, Annotations/, train.txt, val.txt and test.txt"
ENTITIES = (
    "Those are Flickr30K Entities, a separate download from the photos and their captions: "
    "https://github.com/BryanPlummer/flickr30k_entities"
)
PLAIN_DOWNLOAD = {"flickr30k-images", "flickr30k_images", "results.csv", "results_20130124.token"}


@DATASETS.register("flickr30k")
class Flickr30k(Dataset):
    photo_folders: ClassVar[tuple[str, ...]] = (
        "flickr30k-images",
        "flickr30k_images",
        "flickr30k_images/flickr30k_images",
        "images",
    )

    published: ClassVar[Published] = {
        "images": {"train": 29_783, "val": 1_000, "test": 1_000},
        "phrases": {"train": 427_226, "val": 14_433, "test": 14_481},
    }

    @classmethod
    def recognises(cls, root: Path) -> bool:
        """Also the photos alone, so that reading can say what else to download."""
        if (root / "Sentences").is_dir() and (root / "Annotations").is_dir():
            return True
        names = {entry.name for entry in islice(entries(root), len(PLAIN_DOWNLOAD) + 1)}
        return any(name.startswith("flickr30k") for name in names) and names <= PLAIN_DOWNLOAD

    def sources(self) -> Iterator[Path]:
        for split, photos in self._lists().items():
            yield self.root / f"{split}.txt"
            for photo in photos:
                yield from self._files(photo)

    def read(self) -> Iterator[tuple[str, Sample]]:
        for split, photos in self._lists().items():
            for photo in photos:
                sentences, annotation = self._files(photo)
                size, chains = read_chains(annotation)
                phrases = list(self._phrases(sentences, chains))
                yield split, Sample(photo, f"{photo}.jpg", size, phrases)

    def _lists(self) -> dict[str, list[str]]:
        self.require("Sentences", "Annotations", layout=f"{LAYOUT}. {ENTITIES}")
        paths = {split: self.root / f"{split}.txt" for split in SPLITS}
        if not any(path.exists() for path in paths.values()):
            raise self.wrong_root("has no list of photos", LAYOUT)
        return {split: read_photo_list(path) for split, path in paths.items() if path.exists()}

    def _files(self, photo: str) -> tuple[Path, Path]:
        return self.root / "Sentences" / f"{photo}.txt", self.root / "Annotations" / f"{photo}.xml"

    def _phrases(self, path: Path, chains: dict[str, list[Box]]) -> Iterator[Phrase]:
        for number, line in numbered_lines(path):
            caption = MENTION.sub(r"\g<words>", line)
            if "/EN#" in caption:
                raise CiteError(
                    f"{path}, line {number}: a phrase is not of the form [/EN#chain/type words]."
                )
            for mention in MENTION.finditer(line):
                if boxes := chains.get(mention["chain"]):
                    yield Phrase(mention["words"], boxes, mention["types"].split("/"), caption)
                else:
                    self.note("mentions without a box, which the benchmark leaves out")


def read_chains(path: Path) -> tuple[Size, dict[str, list[Box]]]:
    """The photo's size and each coreference chain's boxes."""
    try:
        root = ET.fromstring(read_text(path).strip())
    except ET.ParseError as error:
        raise CiteError(f"{path} is not well-formed XML: {error}.") from error

    def number(element: ET.Element, tag: str, where: str) -> float:
        text = element.findtext(tag, "")
        try:
            if math.isfinite(value := float(text)):
                return value
        except ValueError:
            pass
        raise CiteError(f"{path}, {where}: <{tag}> must be a number, not {text!r}.")

    width, height = (int(number(root, f"size/{tag}", "header")) for tag in ("width", "height"))
    if min(width, height) < 1:
        raise CiteError(f"{path}: the photo's size is {width} x {height}.")
    chains: dict[str, list[Box]] = defaultdict(list)
    for position, item in enumerate(root.iter("object"), start=1):
        if (corners := item.find("bndbox")) is None:
            continue
        where = f"object {position}"
        values = [number(corners, tag, where) for tag in ("xmin", "ymin", "xmax", "ymax")]
        if values[2] < values[0] or values[3] < values[1]:
            raise CiteError(f"{path}, {where}: the box ends before it starts.")
        for name in item.iter("name"):
            chains[(name.text or "").strip()].append(from_inclusive(values, origin=1))
    return (width, height), chains
