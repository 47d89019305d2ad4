"""The files of each label format, written a photo at a time."""

import csv
import json
import shutil
import xml.etree.ElementTree as ET
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import NamedTuple, TextIO

import yaml

from cite.boxes import Box, Size
from cite.datasets.instances import without_suffix
from cite.datasets.table import CLASS_LIST
from cite.datasets.table_columns import FORMULA, as_cell
from cite.datasets.voc import LABEL_MAP
from cite.datasets.voc_files import CORNERS


class Detection(NamedTuple):
    kind: int  # its class's place among the names
    box: Box
    score: float


class Photo(NamedTuple):
    name: str  # under the format's photo folder
    size: Size
    detections: list[Detection]


class Writer(NamedTuple):
    write: Callable[[Path, Sequence[str], Iterable[Photo]], None]
    photo_folder: str
    label_file: str = ""  # where each photo has its own, a pattern for the name without its suffix

    def label_of(self, name: str) -> str:
        return self.label_file.format(without_suffix(name))

    def files_of(self, name: str) -> list[Path]:
        labels = [Path(self.label_of(name))] if self.label_file else []
        return [Path(self.photo_folder, name), *labels]


def _write_coco(folder: Path, names: Sequence[str], photos: Iterable[Photo]) -> None:
    kinds = [{"id": n, "name": name, "supercategory": ""} for n, name in enumerate(names, start=1)]
    numbers = count(1)
    with (
        _create(folder / "annotations/instances_default.json") as file,
        TemporaryFile("w+", encoding="utf-8", dir=folder) as annotations,
    ):
        file.write(
            f'{{"info": {{}}, "licenses": [], "categories": {json.dumps(kinds)},\n"images": ['
        )
        for image, (name, (width, height), detections) in enumerate(photos, start=1):
            _add_item(file, {"id": image, "file_name": name, "width": width, "height": height})
            for kind, (x0, y0, x1, y1), score in detections:
                sides = round(x1 - x0, 6), round(y1 - y0, 6)
                entry = {
                    "id": next(numbers),
                    "image_id": image,
                    "category_id": kind + 1,
                    "bbox": [x0, y0, *sides],
                    "area": round(sides[0] * sides[1], 6),
                    "segmentation": [],
                    "iscrowd": 0,
                    "score": score,
                }
                _add_item(annotations, entry)
        file.write('\n],\n"annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("\n]}\n")


def _add_item(file: TextIO, entry: dict[str, object]) -> None:
    file.write(("\n" if entry["id"] == 1 else ",\n") + json.dumps(entry))


def _write_yolo(folder: Path, names: Sequence[str], photos: Iterable[Photo]) -> None:
    """A row has no score, since importers refuse a sixth value."""
    with _create(folder / "train.txt") as listing:
        for name, (width, height), detections in photos:
            listing.write(f"{YOLO.photo_folder}/{name}\n")
            with _create(folder / YOLO.label_of(name)) as file:
                for kind, (x0, y0, x1, y1), _ in detections:
                    centre = (x0 + x1) / 2 / width, (y0 + y1) / 2 / height
                    values = *centre, (x1 - x0) / width, (y1 - y0) / height
                    print(kind, *(f"{value:.8f}" for value in values), file=file)
    with _create(folder / "data.yaml") as file:
        description = {"path": "./", "train": "train.txt", "names": dict(enumerate(names))}
        yaml.safe_dump(description, file, allow_unicode=True, sort_keys=False)
    # labelImg looks for the names among the labels, unless a photo has taken that file.
    if not (beside_labels := folder / YOLO.label_of(CLASS_LIST)).exists():
        _write_lines(beside_labels, names)


def _write_voc(folder: Path, names: Sequence[str], photos: Iterable[Photo]) -> None:
    with _create(folder / "ImageSets/Main/default.txt") as listing:
        for photo in photos:
            listing.write(f"{without_suffix(photo.name)}\n")
            with _create(folder / VOC.label_of(photo.name)) as file:
                print(ET.tostring(_voc_annotation(photo, names), "unicode"), file=file)
    lines = ["# label:color_rgb:parts:actions", *(f"{name}:::" for name in names)]
    _write_lines(folder / LABEL_MAP, lines)


def _voc_annotation(photo: Photo, names: Sequence[str]) -> ET.Element:
    def add(parent: ET.Element, **children: object) -> ET.Element:
        for tag, text in children.items():
            ET.SubElement(parent, tag).text = str(text)
        return parent

    root = add(
        ET.Element("annotation"), folder=VOC.photo_folder, filename=PurePosixPath(photo.name).name
    )
    add(ET.SubElement(root, "size"), width=photo.size[0], height=photo.size[1], depth=3)
    for kind, (x0, y0, x1, y1), _ in photo.detections:
        item = ET.SubElement(root, "object")
        add(item, name=names[kind], pose="Unspecified", truncated=0, difficult=0)
        corners = map(_short, (x0 + 1, y0 + 1, x1, y1))  # the first and last pixel, counted from 1
        add(ET.SubElement(item, "bndbox"), **dict(zip(CORNERS, corners, strict=True)))
    ET.indent(root)
    return root


def _write_csv(folder: Path, names: Sequence[str], photos: Iterable[Photo]) -> None:
    with _create(folder / "_annotations.csv") as file:
        print("filename", "width", "height", "class", *CORNERS, "score", sep=",", file=file)
        # Quoted, so that a spreadsheet that splits at semicolons finds no formula inside a name.
        table = csv.writer(file, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
        for name, size, detections in photos:
            photo = [f"./{name}" if FORMULA.match(name) else name, *size]
            rows = [
                [*photo, as_cell(names[kind]), *map(_short, box), score]
                for kind, box, score in detections
            ]
            table.writerows(rows or [[*photo, *[None] * 6]])
    _write_lines(folder / CLASS_LIST, names)


def _short(value: float) -> float:
    """Whole pixels as integers, which is all that some tools parse."""
    value = round(value, 6)
    return int(value) if value.is_integer() else value


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with _create(path) as file:
        file.writelines(f"{line}\n" for line in lines)


def _create(path: Path) -> TextIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("x", encoding="utf-8", newline="\n")


YOLO = Writer(_write_yolo, "images/train", "labels/train/{}.txt")
VOC = Writer(_write_voc, "JPEGImages", "Annotations/{}.xml")
WRITERS = {
    "coco": Writer(_write_coco, "images/default"),
    "yolo": YOLO,
    "voc": VOC,
    "csv": Writer(_write_csv, ""),
}
