"""Read annotation files, with errors that name the file."""

from collections.abc import Iterator
from pathlib import Path

from cite.errors import CiteError, reason


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise CiteError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CiteError(f"{path} is not UTF-8 ({reason(error)}). Save it as UTF-8.") from error


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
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
