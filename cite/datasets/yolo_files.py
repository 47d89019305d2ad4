"""Parse YOLO's files: the YAML that describes a data set, and the rows of a label file."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from cite.boxes import Box, Size
from cite.datasets.files import numbered_lines, on_line, read_start, read_text, to_number
from cite.datasets.instances import Instance
from cite.datasets.splitting import SPLIT_WORDS
from cite.errors import CiteError, reason

YAML_SUFFIXES = (".yaml", ".yml")
NAMES_KEY = re.compile(r"""(^|[{,]\s*)["']?names["']?\s*:""", re.MULTILINE)
FIRST_ROW = re.compile(r"\s*\d+(\.0*)?([ \t]+-?[01]?[.,]?\d+([eE][-+]?\d+)?){4}")
OVERSHOOT = 0.5  # of a photo's side; a value further outside 0 to 1 is no fraction


class Description(NamedTuple):
    names: dict[int, str]  # empty if no file gives them
    splits: dict[str, list[str]]  # folders of photos, or files that list them
    base: str = ""  # what those are relative to
    has_keypoints: bool = False


def starts_as_description(path: Path) -> bool:
    return NAMES_KEY.search(read_start(path, 1 << 16)) is not None


def starts_as_labels(path: Path) -> bool:
    return FIRST_ROW.match(read_start(path, 256)) is not None


def read_description(path: Path) -> Description:
    """Only the keys below are used. A `download` key holds code, which is never run."""
    try:
        # This loader builds only text, so classes such as `no` and `007` keep their spelling.
        values = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise CiteError(f"{path}, line {line}: not valid YAML ({error.problem}).") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise CiteError(f"{path} is not valid YAML ({reason(error)}).") from error
    names = values.get("names") if isinstance(values, dict) else None
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        re.fullmatch(r"\d{1,9}", index) and isinstance(name, str) and name.strip()
        for index, name in names.items()
    ):
        raise CiteError(f"{path}: `names` must be a list of class names, or map numbers to them.")
    splits: dict[str, list[str]] = {}
    for key, value in values.items():
        if split := SPLIT_WORDS.get(key.lower()):
            places = value if isinstance(value, list) else [value]
            if not all(isinstance(place, str) for place in places):
                raise CiteError(f"{path}: `{key}` must be a path or a list of paths.")
            splits.setdefault(split, []).extend(p for p in places if p not in ("", "null", "~"))
    numbered = sorted((int(index), name.strip()) for index, name in names.items())
    return Description(dict(numbered), splits, str(values.get("path", "")), "kpt_shape" in values)


def read_instances(path: Path, description: Description, size: Size) -> Iterator[Instance]:
    width, height = size
    for number, line in numbered_lines(path):
        with on_line(path, number):
            index, *values = map(to_number, line.split())
            x0, y0, x1, y1 = _box(values[:4] if description.has_keypoints else values)
            name = _class_name(index, description.names)
        # Rounding removes what writing them as fractions has added to whole pixels.
        x0, y0, x1, y1 = (round(v, 3) for v in (x0 * width, y0 * height, x1 * width, y1 * height))
        yield Instance(name, (x0, y0, x1, y1))


def _class_name(index: float, names: Mapping[int, str]) -> str:
    if index < 0 or not index.is_integer():
        raise ValueError(f"a row starts with its class's number, not {index:g}")
    if names and int(index) not in names:
        raise ValueError(f"class {index:g} has no name; the names end at class {max(names)}")
    return names.get(int(index), str(int(index)))


def _box(values: list[float]) -> Box:
    if len(values) == 5:  # a detector's confidence, or a track's number
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"a row is `class cx cy w h`, or a class and a polygon's points, "
            f"but this one has {len(values) + 1} values"
        )
    if outside := [value for value in values if not -OVERSHOOT <= value <= 1 + OVERSHOOT]:
        raise ValueError(f"{outside[0]:g} is not a fraction of the photo's side, from 0 to 1")
    if len(values) > 4:
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    x, y, width, height = values
    if min(width, height) < 0:
        raise ValueError("the box has a negative width or height")
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
