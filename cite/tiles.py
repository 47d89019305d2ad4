"""Cut a large photo into overlapping tiles, in which small objects are large enough to find."""

import math
from itertools import count

import torch
from pydantic import ConfigDict, Field
from torch import Tensor

from cite.boxes import Size, extent
from cite.registry import Settings

USUAL_TILES, MOST_TILES = 12, 256
LARGE = 1536  # pixels: twice OWL-ViT's side. No smaller photo is tiled.
OVERLAP = 0.15  # of a tile, at least
EDGE = 0.01  # of a tile: a box this near an inner edge has been cut by it
LARGEST_OBJECT = 0.5  # of a tile's side; the whole photo shows larger ones well


class SecondEncoder(Settings):
    """A DINOv2 that describes each region once more."""

    model_config = ConfigDict(frozen=True)

    model: str
    revision: str | None = None
    cells: int = Field(ge=1, le=128)  # along a side


class Detail(Settings):
    """What is taken from a photo besides the regions of its whole view."""

    tiles: int = Field(default=0, ge=0, le=MOST_TILES)  # at most, of a large photo
    large: int = Field(default=0, ge=0)  # the longer side from which a photo is tiled
    pixels: int = Field(default=0, ge=0, le=4096)  # the longer side of a copy, at most
    encoder: SecondEncoder | None = None

    def __or__(self, other: Detail) -> Detail:
        """What serves both."""
        large = min((one.large for one in (self, other) if one.tiles), default=0)
        tiles, pixels = max(self.tiles, other.tiles), max(self.pixels, other.pixels)
        return Detail(
            tiles=tiles, large=large, pixels=pixels, encoder=self.encoder or other.encoder
        )

    def within(self, tiles: int) -> Detail:
        """With a user's own limit on the tiles, where there are any."""
        return self.model_copy(update={"tiles": self.tiles and tiles})

    def most_tiles(self, size: Size) -> int:
        return self.tiles if max(size) >= self.large else 0


NO_DETAIL = Detail()


def tile_windows(size: Size, side: int, most: int) -> list[tuple[int, int, int, int]]:
    """Tiles of `side` pixels, or as much larger as it takes to need no more than `most`."""
    if not side or most < 2 or max(size) < LARGE:
        return []
    for tile in (round(side * 1.02**step) for step in count()):
        counts = [_count(length, tile) for length in size]
        if math.prod(counts) <= most:
            break
    if counts == [1, 1]:
        return []
    across, down = (_spans(length, tile, n) for length, n in zip(size, counts, strict=True))
    return [(x0, y0, x1, y1) for y0, y1 in down for x0, x1 in across]


def _count(length: int, tile: int) -> int:
    return 1 + max(0, math.ceil((length - tile) / (tile * (1 - OVERLAP))))


def _spans(length: int, tile: int, number: int) -> list[tuple[int, int]]:
    tile = min(tile, length)
    starts = (round(place * (length - tile) / max(1, number - 1)) for place in range(number))
    return [(start, start + tile) for start in starts]


def placed(boxes: Tensor, window: tuple[int, int, int, int], size: Size) -> Tensor:
    """A tile's boxes in pixels of the photo. Those that are better seen elsewhere become empty."""
    edges = boxes.new_tensor(window)
    sides = (edges[2:] - edges[:2]).repeat(2)
    boxes = boxes + edges[:2].repeat(2)
    is_inner = (edges > 0) & (edges < extent(size, boxes))
    cut = (((boxes - edges).abs() < EDGE * sides) & is_inner).any(1)
    large = (boxes[:, 2:] - boxes[:, :2]).amax(1) > LARGEST_OBJECT * sides.max()
    return torch.where((cut | large)[:, None], boxes[:, :2].repeat(1, 2), boxes)
