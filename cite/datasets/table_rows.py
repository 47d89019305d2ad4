"""The rows of a CSV or JSON Lines file, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cite.datasets.files import json_lines, read_text
from cite.errors import CiteError, first_few

JSON_SUFFIXES = (".jsonl", ".ndjson")
DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # rows; those above the header are titles
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
# Keras RetinaNet's tables, which Roboflow exports too, have no header.
HEADERLESS_ROW = re.compile(
    r"[^,\n]+\.[a-zA-Z]{3,4}\"?((,-?[\d.]+){4},[^,\n]+|,{5})$", re.MULTILINE
)
HEADERLESS_KEYS = ["image", "xmin", "ymin", "xmax", "ymax", "class"]

type Lacking = Callable[[list[str]], list[str]]  # the needed columns that these keys do not have


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]  # by `column_key`
    semicolons: bool = False  # between the cells


def column_key(name: str) -> str:
    """One spelling for "X Min", "x_min" and "xmin (px)"."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", name.casefold())


def read_rows(path: Path, encoding: str, lacking: Lacking) -> Iterator[Row]:
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise CiteError(f"{path} is a workbook. Save its sheet as CSV UTF-8, and use that file.")
    text = read_text(
        path,
        encoding,
        hint="Save it as CSV UTF-8, or set dataset.encoding (such as cp1252 or utf-16).",
    )
    return (
        _json_rows(path, text)
        if path.suffix.lower() in JSON_SUFFIXES
        else _csv_rows(path, text, lacking)
    )


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    for line, record in json_lines(path, enumerate(text.split("\n"), start=1)):
        _refuse_repeats(path, line, [column_key(name) for name in record])
        yield Row(line, {column_key(name): value for name, value in record.items()})


def _csv_rows(path: Path, text: str, lacking: Lacking) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    start, delimiter, keys = _find_header(path, lines, lacking)
    _refuse_repeats(path, start, keys)
    width = max(place for place, key in enumerate(keys, start=1) if key)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    line = start + 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if start + reader.line_num > line and any(
                cell.count(delimiter) >= width - 1 and "\n" in cell for cell in raw
            ):
                raise CiteError(f"{path}, line {line}: a quotation mark is left open.")
            if len(cells) > len(keys) and any(cells[width:]):
                raise CiteError(
                    f"{path}, line {line}: {len(cells)} cells under {width} headings. "
                    f"Put quotation marks around any phrase or number that contains {delimiter!r}."
                )
            if (
                any(cells) and [column_key(cell) for cell in cells[:width]] != keys[:width]
            ):  # not a repeated header
                yield Row(
                    line, dict(zip(keys, cells + [""] * len(keys), strict=False)), delimiter == ";"
                )
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise CiteError(f"{path}, line {line}: {error}. Is a quotation mark left open?") from error


def _find_header(path: Path, lines: list[str], lacking: Lacking) -> tuple[int, str, list[str]]:
    nearest: tuple[list[str], list[str]] = (lacking([]), [])  # what it lacks, and its cells
    for number, line in enumerate(lines[:HEADER_WITHIN], start=1):
        for delimiter in DELIMITERS:
            cells = next(
                csv.reader(
                    [line[:100_000].replace("\0", "")], delimiter=delimiter, skipinitialspace=True
                ),
                [],
            )
            if not (missing := lacking(keys := [column_key(cell) for cell in cells])):
                return number, delimiter, keys
            nearest = min(nearest, (missing, cells), key=lambda n: (len(n[0]), -len(n[1])))
    if lines and HEADERLESS_ROW.match(lines[0]):
        return 0, ",", HEADERLESS_KEYS
    raise CiteError(f"{path} has no header row: {lacking_columns(*nearest)}.")


def lacking_columns(missing: list[str], found: list[str]) -> str:
    return (
        f"there is no {' and no '.join(missing)} column among [{first_few(found, 12)}]. Name the "
        f"columns as in image,phrase,x0,y0,x1,y1, or set 'dataset.columns={{{missing[0]}:NAME}}'"
    )


def _refuse_repeats(path: Path, line: int, keys: list[str]) -> None:
    for key in keys:
        if key and keys.count(key) > 1:
            raise CiteError(f"{path}, line {line}: there are two columns named {key}.")
