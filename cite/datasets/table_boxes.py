"""Which box convention a table's column names mean, and a row's box under it."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from cite.boxes import Box, from_xywh
from cite.datasets.files import to_number

BoxFormat = Literal["xyxy", "xywh", "cxcywh"]

SIZES = (("w", "h"), ("width", "height"))
NEAR = (("x", "y"), ("left", "top"), ("xmin", "ymin"), ("x0", "y0"), ("x1", "y1"))
CENTRES = (
    ("cx", "cy"),
    ("xc", "yc"),
    ("xcenter", "ycenter"),
    ("centerx", "centery"),
    ("xcentre", "ycentre"),
    ("centrex", "centrey"),
)
# In order of precedence: beside four corners, width and height are the photo's.
COLUMNS: dict[BoxFormat, list[tuple[str, ...]]] = {
    "xyxy": [
        ("x0", "y0", "x1", "y1"),
        ("x1", "y1", "x2", "y2"),
        ("xmin", "ymin", "xmax", "ymax"),
        ("left", "top", "right", "bottom"),
    ],
    "xywh": [near + size for near in NEAR for size in SIZES],
    "cxcywh": [centre + size for centre in CENTRES for size in SIZES],
}
PREFIXES = ("", "box", "bbox")
NOTHING = ("", "nan", "na", "n/a", "null", "none", "-", "[]")
# A mark that could group thousands. Tables with semicolons come from where a comma is decimal.
AMBIGUOUS = {False: re.compile(r"-?[1-9]\d?,\d{3}"), True: re.compile(r"-?[1-9]\.\d{3}")}


class BoxColumns(NamedTuple):
    keys: tuple[str, ...]  # four columns, or one that holds four numbers
    format: BoxFormat

    def read(self, cells: Mapping[str, Any], semicolons: bool) -> Box | None:
        """None for a row without a box. Raises ValueError with the cause."""
        values = [cells.get(key) for key in self.keys]
        if all(map(_is_nothing, values)):
            return None
        if len(values) == 1:
            values = _split_cell(values[0])
        if len(values) != 4 or any(map(_is_nothing, values)):
            raise ValueError("a box needs four numbers, or none if the phrase is absent")
        a, b, c, d = (_number(value, semicolons) for value in values)
        if self.format == "xyxy":
            box = a, b, c, d
        else:
            box = from_xywh((a, b, c, d) if self.format == "xywh" else (a - c / 2, b - d / 2, c, d))
        if box[2] < box[0] or box[3] < box[1]:
            raise ValueError(
                f"read as {self.format}, the box {a:g}, {b:g}, {c:g}, {d:g} ends before it starts"
            )
        return box


def find_box_columns(keys: Collection[str], given: BoxFormat | None) -> BoxColumns:
    """Raises ValueError where the names leave the convention open."""
    found = _candidates(keys)
    if not given and all(columns.format != "xyxy" for columns in found):
        _refuse_three_corners(keys)
    if given:
        found = [columns for columns in found if columns.format == given]
        found += [BoxColumns((key,), given) for key in ("box", "bbox") if key in keys and not found]
    # x0, y0, x1, y1 with a width and a height also matches xywh; the corners are meant.
    corners = {key for columns in found if columns.format == "xyxy" for key in columns.keys}
    found = [c for c in found if c.format == "xyxy" or corners.isdisjoint(c.keys)]
    if len(found) == 1:
        return found[0]
    if found:
        choices = " or ".join(", ".join(columns.keys) for columns in found[:2])
        raise ValueError(f"the box could be {choices}. Remove one set, or set dataset.box_format")
    if "box" in keys or "bbox" in keys:
        raise ValueError(
            "the box column's name does not say whether it holds x0, y0, x1, y1 or x, y, width, "
            "height. Name it box_xyxy or box_xywh, or set dataset.box_format"
        )
    wanted = f" for dataset.box_format={given}" if given else ""
    raise ValueError(
        f"there are no box columns{wanted}. Name them x0, y0, x1, y1 or x, y, w, h or cx, cy, w, h"
    )


def _refuse_three_corners(keys: Collection[str]) -> None:
    """Or the photo's width and height would pass for the box's."""
    for corners in COLUMNS["xyxy"]:
        if len(lacking := set(corners) - set(keys)) == 1:
            raise ValueError(
                f"of {', '.join(corners)}, there is no column {min(lacking)}. "
                "Add it, or set dataset.box_format"
            )


def has_box_columns(keys: Collection[str]) -> bool:
    return bool(_candidates(keys)) or "box" in keys or "bbox" in keys


def _candidates(keys: Collection[str]) -> list[BoxColumns]:
    found = [
        BoxColumns(names, box_format)
        for box_format, choices in COLUMNS.items()
        for choice in choices
        for prefix in PREFIXES
        if set(names := tuple(prefix + name for name in choice)) <= set(keys)
    ]
    found += [BoxColumns((p + f,), f) for f in COLUMNS for p in PREFIXES if p + f in keys]
    return found


def _is_nothing(value: Any) -> bool:
    return value is None or str(value).strip().casefold() in NOTHING


def _split_cell(cell: Any) -> list[Any]:
    if isinstance(cell, list):
        return cell
    inner = str(cell).strip("[]() ")
    by_comma = inner.split(",")
    return by_comma if len(by_comma) == 4 and ";" not in inner else inner.replace(";", " ").split()


def _number(value: Any, semicolons: bool) -> float:
    text = str(value).strip().replace("\u2212", "-")
    if AMBIGUOUS[semicolons].fullmatch(text):
        whole = re.sub("[.,]", "", text)
        raise ValueError(f"{text} could mean {whole} or a fraction. Write {whole} or {text}0")
    return to_number(text)
