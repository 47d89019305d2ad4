"""Draw labelled boxes on photos, singly or as a sheet."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from cite.errors import CiteError
from cite.fonts import font_for
from cite.images import PhotoLike, fit_longer_side, open_image, read_photo
from cite.storage import replacing

PALETTE = ("#00e5ff", "#ffd600", "#ff80ab", "#76ff03", "#ff9100", "#b388ff")
HIT, MISS, TARGET, EDGE = "#76ff03", "#ff5252", "#ffffff", "#202020"
TILE, PITCH = 320, 326  # on a sheet
LONGEST_LABEL = 60
LARGEST_PICTURE = 2048
SIGNATURE = b"Drawn by CITE"  # a comment in the file, by which we know our own pictures


class Mark(NamedTuple):
    box: Sequence[float]
    label: str
    colour: str
    figures: str = ""  # after the label, and never cut off
    dashed: bool = False


def draw_boxes(photo: Image.Image, marks: Iterable[Mark], side: int | None = None) -> Image.Image:
    """A copy of `photo` with the marks on it, scaled so that its longer side is `side`."""
    picture = fit_longer_side(photo, side) if side else photo.copy()
    picture.info = {}  # the photo's EXIF may hold its position, and would turn it again
    scale = max(picture.size) / max(photo.size)
    line, size = max(2, max(picture.size) // 250), max(12, max(picture.size) // 44)
    pen = ImageDraw.Draw(picture)
    scaled = [mark._replace(box=[value * scale for value in mark.box]) for mark in marks]
    for mark in scaled:
        _outline(pen, mark, line)
    taken: list[tuple[float, float, float, float]] = []
    for mark in (mark for mark in scaled if mark.label):
        font = font_for(mark.label, size)
        text = _fitted(mark, font, picture.width - 2 * line)
        width, height = font.getlength(text) + 2 * line, size + 2 * line
        x = max(0, min(mark.box[0], picture.width - width))
        y = max(0, mark.box[1] - height)  # above the box, which may be smaller than its label
        while any(x < r and x + width > l and y < b and y + height > t for l, t, r, b in taken):  # noqa: E741
            y += height
        if y >= picture.height:  # a crowd's labels would pile up out of sight, at a cubic cost
            continue
        taken.append((x, y, x + width, y + height))
        pen.rectangle(taken[-1], fill=mark.colour)
        pen.text((x + line, y + line + 0.8 * size), text, "black", font, anchor="ls")
    return picture


def _outline(pen: ImageDraw.ImageDraw, mark: Mark, line: int) -> None:
    """With a dark edge, so that it shows on a photo of its own colour."""
    x0, y0, x1, y1 = mark.box
    x1, y1 = max(x0, x1 - 1), max(y0, y1 - 1)
    if not mark.dashed:
        pen.rectangle((x0 - 1, y0 - 1, x1 + 1, y1 + 1), outline=EDGE, width=line + 2)
        pen.rectangle((x0, y0, x1, y1), outline=mark.colour, width=line)
        return
    dash, thin = 3 * line, line - 1
    xs, ys = (range(round(start), round(end), 2 * dash) for start, end in ((x0, x1), (y0, y1)))
    across = [(x, y, min(x + dash, x1 + 1), y + thin) for x in xs for y in (y0, y1 - thin)]
    down = [(x, y, x + thin, min(y + dash, y1 + 1)) for y in ys for x in (x0, x1 - thin)]
    for left, top, right, bottom in (*across, *down):
        pen.rectangle((left - 1, top - 1, right + 1, bottom + 1), mark.colour, EDGE)


def _fitted(mark: Mark, font: ImageFont.FreeTypeFont, width: float) -> str:
    label = unicodedata.normalize("NFC", " ".join(mark.label.split()))
    for length in range(min(len(label), LONGEST_LABEL), -1, -1):
        text = f"{label[:length]}{'…' * (length < len(label))} {mark.figures}".strip()
        if font.getlength(text) <= width:
            break
    return text


def draw_photo(photo: PhotoLike, marks: Iterable[Mark], side: int | None = None) -> Image.Image:
    """As `draw_boxes`, for a photo that is not read yet. It is never enlarged."""
    upright = read_photo(photo)
    return draw_boxes(upright, marks, min(max(upright.size), side or LARGEST_PICTURE))


def draw_sheet(photos: Iterable[tuple[Image.Image, list[Mark]]], columns: int = 4) -> Image.Image:
    tiles = [draw_boxes(photo, marks, TILE) for photo, marks in photos]
    rows = max(1, math.ceil(len(tiles) / columns))
    sheet = Image.new("RGB", (columns * PITCH, rows * PITCH), "#303030")
    for place, tile in enumerate(tiles):
        row, column = divmod(place, columns)
        corner = (
            column * PITCH + (PITCH - tile.width) // 2,
            row * PITCH + (PITCH - tile.height) // 2,
        )
        sheet.paste(tile, corner)
    return sheet


def tiles_of(sheet: Image.Image) -> list[Image.Image]:
    corners = product(range(0, sheet.height, PITCH), range(0, sheet.width, PITCH))
    tiles = (sheet.crop((x, y, x + PITCH, y + PITCH)) for y, x in corners)
    return [tile for tile in tiles if not tile.getcolors(1)]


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
    with unreadable, open_image(path) as image:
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
