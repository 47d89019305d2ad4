"""Read annotation files, with errors that name the file."""

import codecs
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ijson

from cite.boxes import Box
from cite.errors import CiteError, reason

WRONG_SHAPE = (TypeError, ValueError, IndexError, AttributeError, OverflowError, RecursionError)


def read_text(
    path: Path, encoding: str = "utf-8-sig", errors: str = "strict", hint: str = "Save it as UTF-8."
) -> str:
    try:
        return path.read_text(encoding, errors)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise CiteError(
            f"{path}, line {line}: the text is not {error.encoding.upper()}. {hint}"
        ) from error
    except (OSError, LookupError, ValueError) as error:
        raise CiteError(f"Cannot read {path}: {reason(error)}.") from error


def numbered_lines(path: Path, errors: str = "strict") -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    for number, line in enumerate(read_text(path, errors=errors).split("\n"), start=1):
        if line.strip():
            yield number, line.strip()


def read_photo_list(path: Path) -> list[str]:
    """Photo ids, one a line, with or without `.jpg`."""
    lines: dict[str, int] = {}
    for number, line in numbered_lines(path):
        photo = line.removesuffix(".jpg")
        if lines.setdefault(photo, number) != number:
            raise CiteError(f"{path}, line {number}: {photo} is already on line {lines[photo]}.")
    return list(lines)


def read_start(path: Path, length: int = 1 << 13) -> str:
    """A file's first ASCII characters, in any encoding: enough to tell its format."""
    try:
        with path.open("rb") as file:
            return file.read(length).replace(b"\0", b"").decode("ascii", "ignore")
    except OSError:
        return ""


def read_names(path: Path) -> list[str]:
    """Class names, one a line."""
    return [name for _, name in numbered_lines(path)]


def read_json(path: Path) -> Any:
    return _parsed(read_text(path), path)


def _parsed(text: str, path: Path, line: int = 1) -> Any:
    """`line` is the text's first."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        raise CiteError(f"{path}, line {line}: not valid JSON ({error.msg}).") from error
    except WRONG_SHAPE as error:
        raise CiteError(f"{path}, from line {line}: {reason(error)}.") from error


def json_lines(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    """The object on each of a file's numbered lines."""
    for number, line in lines:
        if not line.strip():
            continue
        record = _parsed(line, path, number)
        if not isinstance(record, dict):
            raise CiteError(f"{path}, line {number}: each line must be one JSON object.")
        yield number, record


def stream_json_list(path: Path, key: str = "") -> Iterator[Any]:
    """The items of a list at the top level or under `key`, without holding the file in memory."""
    with path.open("rb") as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        try:
            yield from ijson.items(file, f"{key}.item" if key else "item", use_float=True)
        except (ijson.JSONError, UnicodeDecodeError) as error:
            raise CiteError(f"{path} is not valid JSON ({reason(error)}).") from error


def to_number(text: str) -> float:
    """Raises ValueError unless it is finite. A decimal comma is taken for a point."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{text!r} is not a number")
    return number


def to_box(corners: Iterable[Any]) -> Box:
    """Raises ValueError unless they are x0, y0, x1, y1."""
    x0, y0, x1, y1 = map(float, corners)
    if not (math.isfinite(x0 + y0 + x1 + y1) and x0 <= x1 and y0 <= y1):
        raise ValueError(f"{[x0, y0, x1, y1]} are not the corners x0, y0, x1, y1 of a box")
    return x0, y0, x1, y1


@contextmanager
def on_line(path: Path, line: int) -> Iterator[None]:
    """Give a ValueError, whose message is the cause, its file and line."""
    try:
        yield
    except (ValueError, OverflowError) as error:
        raise CiteError(f"{path}, line {line}: {error}.") from error


@contextmanager
def expecting(where: object) -> Iterator[None]:
    """Report a record of the wrong shape as the file's fault."""
    try:
        yield
    except KeyError as error:
        raise CiteError(f"{where}: {error} is missing.") from error
    except WRONG_SHAPE as error:
        raise CiteError(f"{where}: not in the expected format ({reason(error)}).") from error
