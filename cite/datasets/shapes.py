"""Generated pictures of coloured shapes, written and read as Flickr30K Entities files."""

import random
import re
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from PIL import Image, ImageDraw
from pydantic import PositiveInt

from cite.datasets.base import DATASETS, Dataset, Sample
from cite.datasets.flickr30k import Flickr30k
from cite.errors import CiteError, first_few
from cite.storage import digest, replacing

SIDE = 160
COLOURS = {
    "red": (215, 45, 45),
    "green": (40, 160, 70),
    "blue": (50, 90, 220),
    "yellow": (235, 190, 20),
}
CATEGORIES = {"circle": "round", "square": "angular", "triangle": "angular"}
COLUMNS = ("left", "right")
ROWS = ("top", "bottom")
GENERATED_OR_HIDDEN = re.compile(r"[0-9a-f]{12}|\..*")


class Shape(NamedTuple):
    colour: str
    kind: str
    column: int
    row: int
    box: tuple[int, int, int, int]


@DATASETS.register("shapes")
class Shapes(Dataset):
    train: PositiveInt = 400
    val: PositiveInt = 60
    test: PositiveInt = 100

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return root.is_dir() and any(root.iterdir()) and not _others_files(root)

    @cached_property
    def entities(self) -> Flickr30k:
        if self.images:
            raise CiteError("dataset.images would have no effect: name the data set's root too.")
        counts = {"train": self.train, "val": self.val, "test": self.test}
        folder = self.root / digest(counts, self.seed, self.source_digest())[:12]
        if others := _others_files(self.root):
            raise CiteError(
                f"dataset=shapes generates its own pictures, and {self.root} holds other files "
                f"({first_few(others)}). To train on those, name their format with dataset=."
            )
        if not folder.exists():
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / ".lock"):
                if not folder.exists():
                    with replacing(folder) as partial:
                        write_shapes(partial, counts, self.seed)
        return Flickr30k(root=folder)

    def sources(self) -> Iterator[Path]:
        return self.entities.sources()

    def read(self) -> Iterator[tuple[str, Sample]]:
        return self.entities.read()

    def photo_path(self, sample: Sample) -> Path:
        return self.entities.photo_path(sample)


def _others_files(root: Path) -> list[str]:
    names = (path.name for path in root.glob("*"))
    return sorted(name for name in names if not GENERATED_OR_HIDDEN.fullmatch(name))


def write_shapes(root: Path, counts: dict[str, int], seed: int) -> None:
    for folder in ("Sentences", "Annotations", "flickr30k-images"):
        (root / folder).mkdir(parents=True)
    for split, count in counts.items():
        photos = [f"{split}{number}" for number in range(count)]
        (root / f"{split}.txt").write_text("\n".join(photos) + "\n")
        for photo in photos:
            chance = random.Random(f"{seed}{photo}")
            shapes = _arrange(chance)
            _paint(shapes, chance).save(root / "flickr30k-images" / f"{photo}.jpg", quality=95)
            (root / "Sentences" / f"{photo}.txt").write_text(_describe(shapes))
            _annotate(shapes).write(root / "Annotations" / f"{photo}.xml")


def _arrange(chance: random.Random) -> list[Shape]:
    """Four shapes: a pair of twins, one of their colour, and one of their kind.

    So colour, kind and position are each needed to tell some shape from the others.
    """
    colour, other_colour = chance.sample(sorted(COLOURS), 2)
    kind, other_kind = chance.sample(sorted(CATEGORIES), 2)
    looks = [(colour, kind), (colour, kind), (colour, other_kind), (other_colour, kind)]
    shapes = []
    half = SIDE // 2
    for look, cell in zip(looks, chance.sample(range(4), 4), strict=True):
        row, column = divmod(cell, 2)
        side = chance.randint(34, 60)
        x, y = (start * half + chance.randint(6, half - side - 6) for start in (column, row))
        shapes.append(Shape(*look, column, row, (x, y, x + side, y + side)))
    return shapes


def _paint(shapes: list[Shape], chance: random.Random) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), (chance.randint(205, 250),) * 3)
    pen = ImageDraw.Draw(picture)
    for shape in shapes:
        x0, y0, x1, y1 = shape.box
        fill = tuple(value + chance.randint(-18, 18) for value in COLOURS[shape.colour])
        if shape.kind == "triangle":
            pen.polygon([(x0, y1 - 1), (x1 - 1, y1 - 1), ((x0 + x1) // 2, y0)], fill)
        else:
            (pen.ellipse if shape.kind == "circle" else pen.rectangle)(
                (x0, y0, x1 - 1, y1 - 1), fill
            )
    return picture


def _describe(shapes: list[Shape]) -> str:
    twins_share_column = shapes[0].column == shapes[1].column
    lines = []
    for chain, shape in enumerate(shapes, start=1):
        place = ROWS[shape.row] if twins_share_column else COLUMNS[shape.column]
        words = f"the {shape.colour} {shape.kind}" + (f" at the {place}" if chain <= 2 else "")
        lines.append(f"Here is [/EN#{chain}/{CATEGORIES[shape.kind]} {words}] .\n")
    return "".join(lines)


def _annotate(shapes: list[Shape]) -> ET.ElementTree:
    root = ET.Element("annotation")
    size = ET.SubElement(root, "size")
    for tag in ("width", "height"):
        ET.SubElement(size, tag).text = str(SIDE)
    for chain, shape in enumerate(shapes, start=1):
        item = ET.SubElement(root, "object")
        ET.SubElement(item, "name").text = str(chain)
        corners = ET.SubElement(item, "bndbox")
        x0, y0, x1, y1 = shape.box
        for tag, value in {"xmin": x0 + 1, "ymin": y0 + 1, "xmax": x1, "ymax": y1}.items():
            ET.SubElement(corners, tag).text = str(value)
    return ET.ElementTree(root)
