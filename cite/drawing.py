"""Draw labelled boxes on photos, singly or as a sheet."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from cite.errors import CiteError
from cite.images import FORMATS, PhotoLike, fit_longer_side, read_photo
from cite.storage import replacing

PALETTE = ("#00e5ff", "#ffd600", "#ff80ab", "#76ff03", "#ff9100", "#b388ff")
HIT, MISS, TARGET = "#76ff03", "#ff5252", "#ffffff"
TILE = 320
LONGEST_LABEL = 60
LARGEST_PICTURE = 2048
SIGNATURE = b"Drawn by CITE"  # a comment in the file, by which we know our own pictures


class Mark(NamedTuple):
    box: Sequence[float]
    label: str
    colour: str


def draw_boxes(photo: Image.Image, marks: Iterable[Mark], side: int | None = None) -> Image.Image:
    """A copy of `photo` with the marks on it, scaled so that its longer side is `side`."""
    picture = fit_longer_side(photo, side) if side else photo.copy()
    picture.info = {}  # the photo's EXIF may hold its position, and would turn it again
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
        if y >= picture.height:  # a crowd's labels would pile up out of sight, at a cubic cost
            continue
        taken.append((x, y, x + width + line, y + height + line))
        pen.rectangle(taken[-1], fill=colour)
        pen.text((x + line, y), text, fill="black", font=font)
    return picture


def draw_photo(photo: PhotoLike, marks: Iterable[Mark], side: int | None = None) -> Image.Image:
    """As `draw_boxes`, for a photo that is not read yet. It is never enlarged."""
    upright = read_photo(photo)
    return draw_boxes(upright, marks, min(max(upright.size), side or LARGEST_PICTURE))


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


def check_picture_path(path: Path) -> str:
    """The format that the name asks for. Refuses to replace anything but a picture of ours."""
    kind = Image.registered_extensions().get(path.suffix.lower())
    if kind not in Image.SAVE:
        raise CiteError(f"Cannot write the picture {path}: end its name in .png or .jpg.")
    if path.exists(follow_symlinks=False) and not _is_ours(path):
        raise CiteError(
            f"A picture at {path} would write over a file that CITE did not draw. "
            "Choose another name, or delete that file."
        )
    return str(kind)


def _is_ours(path: Path) -> bool:
    unreadable = suppress(OSError, ValueError, Image.DecompressionBombError)
    with unreadable, Image.open(path, formats=FORMATS) as image:
        return SIGNATURE.decode() in str([image.info.get(key) for key in ("comment", "xmp")])
    return False


def save_picture(picture: Image.Image, path: Path) -> None:
    kind, text = check_picture_path(path), PngInfo()
    text.add_text("comment", SIGNATURE)
    signed: dict[str, dict[str, Any]] = {
        "PNG": {"pnginfo": text, "compress_level": 1},
        "JPEG": {"comment": SIGNATURE},
        "WEBP": {"xmp": SIGNATURE},
    }
    with replacing(path) as partial:
        picture.save(partial, kind, **signed.get(kind, {}))
