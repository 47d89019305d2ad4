"""Draw labelled boxes on photos, singly or as a sheet."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from cite.errors import CiteError, reason
from cite.images import fit_longer_side

PALETTE = ("#00e5ff", "#ffd600", "#ff80ab", "#76ff03", "#ff9100", "#b388ff")
HIT, MISS, TARGET = "#76ff03", "#ff5252", "#ffffff"
TILE = 320
LONGEST_LABEL = 60


class Mark(NamedTuple):
    box: Sequence[float]
    label: str
    colour: str


def draw_boxes(photo: Image.Image, marks: Iterable[Mark], side: int | None = None) -> Image.Image:
    """A copy of `photo` with the marks on it, scaled so that its longer side is `side`."""
    picture = fit_longer_side(photo, side) if side else photo.copy()
    scale = max(picture.size) / max(photo.size)
    line = max(2, max(picture.size) // 250)
    font = ImageFont.load_default(size=max(13, max(picture.size) // 40))
    pen = ImageDraw.Draw(picture)
    scaled = [mark._replace(box=[value * scale for value in mark.box]) for mark in marks]
    for (x0, y0, x1, y1), _, colour in scaled:
        pen.rectangle((x0, y0, max(x0, x1 - 1), max(y0, y1 - 1)), outline=colour, width=line)
    taken: list[tuple[float, float, float, float]] = []
    for (x0, y0, _, _), label, colour in scaled:
        if not label:
            continue
        text = " ".join(label.split())[:LONGEST_LABEL]
        _, _, width, height = pen.textbbox((line, line), text, font)
        x = max(0, min(x0, picture.width - width - line))
        y = max(0, y0 - height - line)  # above the box, which may be smaller than its label
        while any(x < r and x + width > l and y < b and y + height > t for l, t, r, b in taken):  # noqa: E741
            y += height + line
        taken.append((x, y, x + width + line, y + height + line))
        pen.rectangle(taken[-1], fill=colour)
        pen.text((x + line, y), text, fill="black", font=font)
    return picture


def draw_sheet(photos: Iterable[tuple[Image.Image, list[Mark]]], columns: int = 4) -> Image.Image:
    tiles = [draw_boxes(photo, marks, TILE) for photo, marks in photos]
    pitch = TILE + 6
    rows = max(1, math.ceil(len(tiles) / columns))
    sheet = Image.new("RGB", (columns * pitch, rows * pitch), "#303030")
    for place, tile in enumerate(tiles):
        row, column = divmod(place, columns)
        corner = (
            column * pitch + (pitch - tile.width) // 2,
            row * pitch + (pitch - tile.height) // 2,
        )
        sheet.paste(tile, corner)
    return sheet


def save_picture(picture: Image.Image, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)
    except (OSError, ValueError) as error:
        raise CiteError(f"Cannot write the picture {path}: {reason(error)}.") from error
