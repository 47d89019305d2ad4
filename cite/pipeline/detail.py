"""A photo's tiles and pixels, which join the regions of its whole view."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from cite.boxes import extent
from cite.features import FeatureSource
from cite.images import fit_longer_side
from cite.pipeline.cache import Storage, pack_regions, unpack_regions
from cite.regions import Regions
from cite.storage import Tensors
from cite.tiles import Detail, placed, tile_windows


def encode_detail(
    source: FeatureSource, photo: Image.Image, detail: Detail, storage: Storage
) -> Tensors:
    """As an entry of the cache."""
    entry = {}
    if windows := tile_windows(photo.size, source.tile_side(), detail.most_tiles(photo.size)):
        tiles = [source.encode_photo(photo.crop(window), "") for window in windows]
        boxes = [placed(t.boxes, w, photo.size) for t, w in zip(tiles, windows, strict=True)]
        features = torch.cat([tile.features for tile in tiles])
        entry = pack_regions(Regions(torch.cat(boxes), features, photo.size), storage)
        entry["tiles"] = torch.tensor(windows) / extent(photo.size, entry["boxes"])
    if detail.pixels:
        copy = fit_longer_side(photo, min(detail.pixels, max(photo.size)))
        entry["pixels"] = torch.from_numpy(np.array(copy)).permute(2, 0, 1).contiguous()
    return entry


def with_detail(whole: Regions, entry: Tensors) -> Regions:
    regions = whole.joined(unpack_regions(entry)) if "tiles" in entry else whole
    return replace(regions, tiles=entry.get("tiles"), pixels=entry.get("pixels"))
