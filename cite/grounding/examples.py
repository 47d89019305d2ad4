"""A picture of an object as the prompt, in place of words."""

import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter

from cite.boxes import Box, clip, iou
from cite.errors import CiteError
from cite.features import FeatureSource, Phrases
from cite.images import PhotoLike, read_photo

CONTEXT = 3.0  # the side of the square that the object is seen in, in its own longer side
LARGEST_VIEW = 1536
GREY = (128, 128, 128)
BLUR = 0.05  # of the view's side


@dataclass(frozen=True, eq=False)
class Example:
    """An object to find more of. It can stand wherever a phrase does.

    Args:
        photo: A path, a PIL image or an array. Without `box`, a crop that the object fills.
        box: The object's `[x0, y0, x1, y1]` in pixels of that photo.
        name: The `phrase` of its hits. By default the file's name, or "example".

    Example:
        grounder.detect("shelf.jpg", cite.Example("other.jpg", [40, 60, 120, 200], "my tin"))
    """

    photo: PhotoLike
    box: Box | None = None
    name: str = ""

    def __str__(self) -> str:
        is_file = isinstance(self.photo, str | PathLike)
        return self.name or (Path(self.photo).stem if is_file else "example")  # type: ignore[arg-type]


def encode_example(source: FeatureSource, example: Example) -> Phrases:
    """The object is shown to the source at a size that it finds easily, in its surroundings."""
    photo = read_photo(example.photo)
    box = _checked_box(example, photo)
    side = CONTEXT * float((box[2:] - box[:2]).max())
    corner = (box[:2] + box[2:] - side) / 2
    scale = min(1, LARGEST_VIEW / side)
    seen = clip(torch.cat([corner, corner + side]), photo.size).round()
    x0, y0, x1, y1 = ((seen - corner.repeat(2)) * scale).round().int().tolist()
    size = max(1, x1 - x0), max(1, y1 - y0)
    part = photo.resize(size, box=tuple(seen.tolist()))
    view = Image.new("RGB", (math.ceil(side * scale),) * 2, GREY)
    if example.box is None:
        view = _continued(part, (x0, y0), view.width)
    view.paste(part, (x0, y0))
    regions = source.encode_photo(view, "")
    overlaps = iou((box - corner.repeat(2))[None] * scale, regions.boxes.cpu())[0]
    return source.encode_example(regions, overlaps.to(regions.boxes.device))


def _continued(part: Image.Image, place: tuple[int, int], side: int) -> Image.Image:
    """A crop's edges, extended and blurred. On grey, its rectangle would pass for the object."""
    (x, y), (width, height) = place, part.size
    margins = (y, max(0, side - y - height)), (x, max(0, side - x - width)), (0, 0)
    extended = Image.fromarray(np.pad(np.asarray(part), margins, "edge"))
    return extended.filter(ImageFilter.GaussianBlur(BLUR * side))


def _checked_box(example: Example, photo: Image.Image) -> torch.Tensor:
    try:
        given = (0, 0, *photo.size) if example.box is None else example.box
        box = clip(torch.tensor([float(value) for value in given]), photo.size)
    except TypeError, ValueError, RuntimeError:
        raise CiteError(f"The box of {example} must be four numbers: x0, y0, x1, y1.") from None
    if not (box[2:] - box[:2] >= 2).all():
        raise CiteError(
            f"The box of {example} holds under 2 x 2 of its photo's {photo.width} x {photo.height} "
            "pixels. Give x0, y0, x1, y1 in pixels."
        )
    return box
