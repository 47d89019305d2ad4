"""What a table's columns mean, and a row's values under them."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from cite.boxes import Box, Size
from cite.datasets.files import to_number
from cite.datasets.table_boxes import BoxColumns, BoxFormat, find_box_columns
from cite.datasets.table_rows import Row, column_key, lacking_columns
from cite.words import normalise

Role = Literal["image", "phrase", "class", "split", "category", "caption", "group"]

CLASS_NAMES = ("label", "labelname", "classname", "class")
# The first name that a table has is the one used.
NAMES = {
    "image": (
        *("imagepath", "photopath", "filepath", "path", "image", "photo", "filename", "file"),
        *("imagename", "imagefile", "img"),
    ),
    "phrase": (
        *("phrase", "text", "query", "expression", *CLASS_NAMES, "description", "phrases"),
        "regionattributes",
    ),
    "split": ("split", "subset"),
    "category": ("category",),
    "caption": ("caption", "sentence"),
    "group": ("group",),
}
PHOTO_SIZES = (("imagewidth", "imageheight"), ("width", "height"))
TEXT_LIST = re.compile(r"""\[\s*['"].*['"]\s*\]""", re.DOTALL)
# Spreadsheets run a cell that starts as a formula does, unless an apostrophe comes first.
FORMULA = re.compile(r"'*[=+\-@]")


class Columns(NamedTuple):
    keys: dict[str, str]  # by role
    boxes: BoxColumns | None
    has_classes: bool  # the phrase's column holds the classes of a detection task

    def texts(self, row: Row) -> dict[str, str]:
        """The cells by role. A role without a column reads as empty."""
        values = {role: row.cells[key] for role, key in self.keys.items()}
        return defaultdict(
            str, {role: "" if v is None else str(v).strip() for role, v in values.items()}
        )

    def box(self, row: Row) -> Box | None:
        return self.boxes and self.boxes.read(row.cells, row.semicolons)

    def phrases(self, row: Row) -> list[str]:
        """One, or those of a list, which all describe the row's box."""
        value = row.cells[self.keys["phrase"]]
        if isinstance(value, str) and self.has_classes:
            value = value.removeprefix("'") if FORMULA.match(value) else value
        elif isinstance(value, str) and TEXT_LIST.fullmatch(value):
            with suppress(ValueError, SyntaxError, TypeError):
                value = ast.literal_eval(value)
        values = value if isinstance(value, list) else [value]
        if any(isinstance(one, list | dict) for one in values):
            raise ValueError("a phrase must be text, or a list of texts")
        texts = (" ".join(str(one).split()) for one in values if one is not None)
        return list(filter(normalise, texts))

    def photo_size(self, row: Row, box: Box | None) -> Size | None:
        """The size that the box refers to, if the row states it."""
        for keys in PHOTO_SIZES:
            if not (box and self.boxes and set(keys) <= row.cells.keys() - set(self.boxes.keys)):
                continue
            with suppress(ValueError):
                width, height = (to_number(str(row.cells[key])) for key in keys)
                own = box[2] - box[0], box[3] - box[1]  # which some tables give beside the corners
                if min(width, height) >= 1 and max(abs(width - own[0]), abs(height - own[1])) > 1:
                    return round(width), round(height)
        return None


def as_cell(class_name: str) -> str:
    """A class as text that a spreadsheet does not run, and that `Columns.phrases` reads back."""
    return f"'{class_name}" if FORMULA.match(class_name) else class_name


def states_sizes(keys: Collection[str]) -> bool:
    return any(width in keys and height in keys for width, height in PHOTO_SIZES)


def lacking(keys: Collection[str], renamed: Mapping[str, str]) -> list[str]:
    """The needed columns that are not among the keys."""
    found = _roles(keys, renamed)
    return [role for role in ("image", "phrase") if role not in found]


def find_columns(
    keys: Collection[str], renamed: Mapping[str, str], box_format: BoxFormat | None, is_json: bool
) -> Columns:
    """Raises ValueError with the cause."""
    if missing := lacking(keys, renamed):
        raise ValueError(lacking_columns(missing, list(keys)))
    for role, name in renamed.items():
        if not is_json and column_key(name) not in keys:
            raise ValueError(f"dataset.columns.{role} is {name}, but there is no such column")
    roles = _roles(keys, renamed)
    # In JSON Lines an absent phrase may leave the box's keys out.
    is_bare = is_json and set(keys) <= set(roles.values())
    has_classes = "class" in renamed or ("phrase" not in renamed and roles["phrase"] in CLASS_NAMES)
    return Columns(roles, None if is_bare else find_box_columns(keys, box_format), has_classes)


def _roles(keys: Collection[str], renamed: Mapping[str, str]) -> dict[str, str]:
    given = {role.replace("class", "phrase"): [column_key(name)] for role, name in renamed.items()}
    return {
        role: key
        for role, names in NAMES.items()
        for key in reversed(given.get(role, names))
        if key in keys
    }
