"""The pictures that the encoder is shown of one photo."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from PIL import Image, ImageOps

from cite.boxes import Box, Size

CONTEXT = 1.2  # a crop's sides, over its box's
SMALLEST_CROP = 1 / 3  # of the photo's shorter side
SLIMMEST_CROP = 0.75  # its shorter side, over its longer


class View(NamedTuple):
    kind: Literal["whole", "mirror", "mask", "crop"] = "whole"
    boxes: tuple[Box, ...] = ()  # in whole pixels, so that near twins are one view


WHOLE, MIRRORED = View(), View("mirror")


def masked(boxes: Iterable[Box]) -> View:
    """The paper's sub-image: the full frame, black outside the boxes."""
    return View("mask", tuple(sorted({_rounded(box) for box in boxes})))


def cropped(box: Box) -> View:
    return View("crop", (_rounded(box),))


def _rounded(box: Box) -> Box:
    return round(box[0]), round(box[1]), round(box[2]), round(box[3])


def render(view: View, photo: Image.Image, original: Size, pad: bool) -> Image.Image:
    """`photo` may be a smaller copy. Padding to a square keeps a centre crop from cutting boxes."""
    if not view.boxes:
        return photo if view == WHOLE else ImageOps.mirror(photo)
    scale = photo.width / original[0]
    boxes = [[scale * value for value in box] for box in view.boxes]
    if view.kind == "crop":
        picture = photo.crop(_with_context(boxes[0], photo.size))
    else:
        picture = Image.new("RGB", photo.size)
        for x0, y0, x1, y1 in boxes:
            corners = math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)
            picture.paste(photo.crop(corners), corners[:2])
    return ImageOps.pad(picture, (max(picture.size),) * 2, color="black") if pad else picture


def _with_context(box: list[float], size: Size) -> tuple[int, int, int, int]:
    sides = [CONTEXT * (box[axis + 2] - box[axis]) for axis in (0, 1)]
    least = SLIMMEST_CROP * max(*sides, SMALLEST_CROP * min(size))
    near, far = [], []
    for axis, limit in enumerate(size):
        side = min(limit, max(1, round(max(sides[axis], least))))
        near.append(min(max(0, round((box[axis] + box[axis + 2] - side) / 2)), limit - side))
        far.append(near[-1] + side)
    return near[0], near[1], far[0], far[1]
