"""A run's predictions as COCO detection results, in which each distinct phrase is a category."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cite.datasets.files import expecting, read_json
from cite.errors import CiteError
from cite.export.folder import new_folder
from cite.grounding.run_folder import PREDICTIONS
from cite.images import SUFFIXES
from cite.words import normalise

Record = dict[str, Any]


def export_coco(run: Path, folder: Path, annotations: Path | None) -> None:
    """Write results.json with the ids of `annotations`, or else with an annotations.json."""
    path = run / PREDICTIONS
    if not path.is_file():
        raise CiteError(f"{run} has no {PREDICTIONS}. Give a finished run's folder.")
    with expecting(path), path.open("rb") as file:
        records = [_record(row) for row in map(json.loads, file)]
        files = {} if annotations else {"annotations.json": _ground_truth(records)}
    with expecting(annotations):
        truth = read_json(annotations) if annotations else files["annotations.json"]
        named = {image["file_name"].replace("\\", "/"): image["id"] for image in truth["images"]}
        images = {_stem(name): number for name, number in named.items()} | named
        categories = {_name(entry["name"]): entry["id"] for entry in truth["categories"]}

    results = {}  # a phrase that several captions repeat is one detection
    for record in (record for record in records if record["box"]):
        image, category = images.get(record["image"]), categories.get(_name(record["phrase"]))
        if image is None or category is None:
            raise CiteError(
                f"{annotations} has no photo {record['image']} or no category "
                f"{record['phrase']!r}. Without --annotations, a file that fits is written."
            )
        results[image, category] = {
            "image_id": image,
            "category_id": category,
            "bbox": _xywh(record["box"]),
            "score": record["score"],
        }
    with new_folder(folder) as partial:
        partial.mkdir()
        for name, content in (files | {"results.json": list(results.values())}).items():
            (partial / name).write_text(json.dumps(content))


def _record(row: Record) -> Record:
    """A mixture's parts may use the same ids, so each is a folder."""
    image = f"{row['dataset']}/{row['image']}" if "dataset" in row else row["image"]
    keys = ("phrase", "box", "score", "target", "targets")
    return {"image": image} | {key: row.get(key) for key in keys}


def _ground_truth(records: list[Record]) -> Record:
    images: dict[str, int] = {}
    categories: dict[str, int] = {}
    boxes: dict[tuple, None] = {}
    for record in records:
        image = images.setdefault(record["image"], len(images) + 1)
        category = categories.setdefault(_name(record["phrase"]), len(categories) + 1)
        for box in filter(None, record["targets"] or [record["target"]]):
            boxes[image, category, *_xywh(box)] = None
    return {
        "info": {},
        "images": [{"id": number, "file_name": _file(name)} for name, number in images.items()],
        "categories": [{"id": number, "name": name} for name, number in categories.items()],
        "annotations": [
            {"id": number, "image_id": image, "category_id": category}
            | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            for number, (image, category, *box) in enumerate(boxes, start=1)
        ],
    }


def _file(photo_id: str) -> str:
    """In some formats, the id lacks the file's type."""
    return photo_id if photo_id.lower().endswith(SUFFIXES) else f"{photo_id}.jpg"


def _stem(file_name: str) -> str:
    return file_name.rpartition(".")[0] or file_name


def _name(phrase: str) -> str:
    return normalise(phrase.replace("_", " "))


def _xywh(box: Sequence[float]) -> list[float]:
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]
