"""Turn the rows of tools that keep JSON in a cell into plain rows, one for each box."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cite.boxes import Box, enclose, from_xywh
from cite.datasets.files import expecting
from cite.datasets.table_boxes import has_box_columns
from cite.datasets.table_rows import Row

CORNERS = ("x0", "y0", "x1", "y1")


def plain_rows(path: Path, rows: Iterable[Row]) -> Iterator[Row]:
    is_label_studio = None
    for row in rows:
        if is_label_studio is None:
            is_label_studio = {"image", "label", "annotationid"} <= row.cells.keys()
            is_label_studio &= not has_box_columns(row.cells)
        if is_label_studio or "regionshapeattributes" in row.cells:
            with expecting(f"{path}, line {row.line}"):
                found = list((_label_studio if is_label_studio else _via)(row.cells))
            yield from (Row(row.line, cells) for cells in found)
        else:
            yield row


def _label_studio(cells: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A row is a photo, whose rectangles are in percent and turned about their first corner."""
    photo = "/" + cells["image"].partition("?d=")[2] if "?d=" in cells["image"] else cells["image"]
    regions = json.loads(cells["label"] or "[]")
    if not regions:
        yield _row(photo, "", None)
    for region in regions:
        across, down = region["original_width"] / 100, region["original_height"] / 100
        x, y = region["x"] * across, region["y"] * down
        width, height = region["width"] * across, region["height"] * down
        angle = math.radians(region.get("rotation", 0))
        cos, sin = math.cos(angle), math.sin(angle)
        corners = [
            (x + u * cos - v * sin, y + u * sin + v * cos) for u in (0, width) for v in (0, height)
        ]
        for name in region["rectanglelabels"]:
            yield _row(photo, name, _around(corners))


def _via(cells: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The VGG Image Annotator: a row is a region, whose first attribute is its class."""
    shape = json.loads(cells["regionshapeattributes"] or "{}")
    attributes = json.loads(cells["regionattributes"] or "{}")
    name = next((value for value in attributes.values() if isinstance(value, str)), "")
    if not shape:
        box = None
    elif shape["name"] == "rect":
        box = from_xywh([shape[key] for key in ("x", "y", "width", "height")])
    elif shape["name"] in ("polygon", "polyline"):
        box = _around(zip(shape["all_points_x"], shape["all_points_y"], strict=True))
    else:
        raise ValueError(f"a region must be a rectangle or a polygon, not a {shape['name']}")
    yield _row(cells["filename"], name, box)


def _around(points: Iterable[tuple[float, float]]) -> Box:
    return enclose([(x, y, x, y) for x, y in points])


def _row(photo: str, name: str, box: Box | None) -> dict[str, Any]:
    corners = [round(value, 3) for value in box] if box else [None] * 4
    return {"image": photo, "class": name, **dict(zip(CORNERS, corners, strict=True))}
