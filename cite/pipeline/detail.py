"""A photo's tiles, pixels and second features, which join the regions of its whole view."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from cite.boxes import extent
from cite.features import FeatureSource
from cite.images import fit_longer_side
from cite.pipeline.cache import Storage, pack_regions, unpack_regions
from cite.regions import Regions, two_bytes
from cite.storage import Tensors
from cite.tiles import Detail, placed, tile_windows


def prepare_detail(source: FeatureSource, detail: Detail) -> None:
    """Before several threads start to encode."""
    source.prepare()
    if detail.encoder:
        source.second_encoder(detail.encoder).prepare()


def encode_detail(
    source: FeatureSource, photo: Image.Image, whole: Regions, detail: Detail, storage: Storage
) -> Tensors:
    """As an entry of the cache."""
    entry, views = {}, [(photo, whole)]
    if windows := tile_windows(photo.size, source.tile_side(), detail.most_tiles(photo.size)):
        crops = list(map(photo.crop, windows))
        tiles = [source.encode_photo(crop, "") for crop in crops]
        views += zip(crops, tiles, strict=True)
        boxes = [placed(t.boxes, w, photo.size) for t, w in zip(tiles, windows, strict=True)]
        features = torch.cat([tile.features for tile in tiles])
        entry = pack_regions(Regions(torch.cat(boxes), features, photo.size), storage)
        entry["tiles"] = torch.tensor(windows) / extent(photo.size, entry["boxes"])
    if detail.encoder:
        describe = source.second_encoder(detail.encoder).describe
        described = [describe(view, regions.unit_boxes) for view, regions in views]
        entry["descriptions"] = two_bytes(torch.cat(described))
    if detail.pixels:
        copy = fit_longer_side(photo, min(detail.pixels, max(photo.size)))
        entry["pixels"] = torch.from_numpy(np.array(copy)).permute(2, 0, 1).contiguous()
    return entry


def with_detail(whole: Regions, entry: Tensors) -> Regions:
    regions = whole.joined(unpack_regions(entry)) if "tiles" in entry else whole
    tiles, pixels, descriptions = map(entry.get, ("tiles", "pixels", "descriptions"))
    return replace(regions, tiles=tiles, pixels=pixels, descriptions=descriptions)
