"""The rows of a CSV or JSON Lines file, as people and spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cite.datasets.files import read_text
from cite.errors import CiteError

JSON_SUFFIXES = (".jsonl", ".ndjson")
DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # rows; those above the header are titles


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]  # by `column_key`
    semicolons: bool = False  # between the cells


def column_key(name: str) -> str:
    """One spelling for "X Min", "x_min" and "xmin (px)"."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", name.casefold())


def read_rows(path: Path, encoding: str, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    text = read_text(
        path,
        encoding,
        hint="Save it as CSV UTF-8, or set dataset.encoding (such as cp1252 or utf-16).",
    )
    return (
        _json_rows(path, text)
        if path.suffix.lower() in JSON_SUFFIXES
        else _csv_rows(path, text, is_header)
    )


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    for line, content in enumerate(text.split("\n"), start=1):
        if not content.strip():
            continue
        try:
            record = json.loads(content)
        except json.JSONDecodeError as error:
            raise CiteError(f"{path}, line {line}: not valid JSON ({error.msg}).") from error
        if not isinstance(record, dict):
            raise CiteError(f"{path}, line {line}: each line must be one JSON object.")
        _refuse_repeats(path, line, [column_key(name) for name in record])
        yield Row(line, {column_key(name): value for name, value in record.items()})


def _csv_rows(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    start, delimiter, keys = _find_header(path, lines, is_header)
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


def _find_header(
    path: Path, lines: list[str], is_header: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:HEADER_WITHIN], start=1):
        for delimiter in DELIMITERS:
            cells = next(
                csv.reader(
                    [line[:100_000].replace("\0", "")], delimiter=delimiter, skipinitialspace=True
                ),
                [],
            )
            if is_header(keys := [column_key(cell) for cell in cells]):
                return number, delimiter, keys
    raise CiteError(
        f"{path} has no header row with a photo and a phrase column, "
        "as in: image,phrase,x0,y0,x1,y1"
    )


def _refuse_repeats(path: Path, line: int, keys: list[str]) -> None:
    for key in keys:
        if key and keys.count(key) > 1:
            raise CiteError(f"{path}, line {line}: there are two columns named {key}.")
