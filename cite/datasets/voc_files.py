"""Parse one Pascal VOC annotation."""

import re
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from cite.boxes import Box, Size, from_inclusive
from cite.datasets.files import on_line, read_start, to_number
from cite.datasets.instances import Instance, stated_size
from cite.errors import CiteError, reason

ROOT_TAG = re.compile(r"<annotation[\s>/]")
CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Annotation(NamedTuple):
    filename: str  # this and the size are often stale
    size: Size | None
    instances: list[Instance]
    objects_without_box: int


def starts_as_annotation(path: Path) -> bool:
    return ROOT_TAG.search(read_start(path)) is not None


def read_annotation(path: Path) -> Annotation:
    root, lines = _parse(path)
    if root.tag != "annotation":
        raise CiteError(f"{path}, line {lines[root]}: expected <annotation>, not <{root.tag}>.")

    def number(corners: Element, tag: str) -> float:
        if (element := corners.find(tag)) is None:
            raise ValueError(f"the box has no <{tag}>")
        with on_line(path, lines[element]):
            return to_number((element.text or "").strip())

    objects, instances = root.findall("object"), []
    for item in objects:  # the boxes of its parts, such as hands, lie deeper
        if (corners := item.find("bndbox")) is None:
            continue
        if not (name := item.findtext("name", "").strip()):
            raise CiteError(f"{path}, line {lines[item]}: the object has no <name>.")
        with on_line(path, lines[corners]):
            box = _box([number(corners, tag) for tag in CORNERS])
        is_difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
        instances.append(Instance(name, box, is_difficult))
    filename = root.findtext("filename", "").strip().replace("\\", "/").rpartition("/")[2]
    return Annotation(filename, _stated_size(root), instances, len(objects) - len(instances))


def _box(corners: list[float]) -> Box:
    x0, y0, x1, y1 = (round(value, 6) for value in from_inclusive(corners, origin=1))
    if x1 < x0 or y1 < y0:
        raise ValueError("the box ends before it starts")
    if corners[:2] == corners[2:]:  # a stray click, not an object of one pixel
        return x0, y0, x0, y0
    # Many tools count from 0, and mean the photo's edge by it.
    return 0.0 if x0 == -1 else x0, 0.0 if y0 == -1 else y0, x1, y1


def _stated_size(root: Element) -> Size | None:
    try:
        return stated_size({side.tag: side.text for side in root.iterfind("size/*")})
    except ValueError:
        return None


def _parse(path: Path) -> tuple[Element, dict[Element, int]]:
    """The tree, and the line of each element, which ElementTree's own parser does not keep."""
    parser, builder = expat.ParserCreate(), TreeBuilder()
    lines: dict[Element, int] = {}

    def start(tag: str, attributes: dict[str, str]) -> None:
        lines[builder.start(tag, attributes)] = parser.CurrentLineNumber

    parser.StartElementHandler, parser.EndElementHandler = start, builder.end
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(path.read_bytes(), True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise CiteError(f"{path}, line {error.lineno}: not valid XML ({cause}).") from error
    except (ValueError, LookupError) as error:
        raise CiteError(f"{path}, line 1: {reason(error)}. Save it as UTF-8.") from error
    except OSError as error:
        raise CiteError(f"Cannot read {path}: {reason(error)}.") from error
    return builder.close(), lines
