"""A region encoder with nothing to download: a thumbnail of the box and its surroundings."""

from importlib import import_module

import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from cite.boxes import extent
from cite.features.base import REGION_ENCODERS, RegionEncoder
from cite.images import fit_longer_side

SIDE = 160
MARGIN = 0.15


@REGION_ENCODERS.register("pixels")
class Pixels(RegionEncoder):
    grid: int = Field(default=8, ge=1, le=64)

    def prepare(self) -> None:
        import_module("torchvision")

    def encode(self, photo: Image.Image, boxes: Tensor) -> Tensor:
        from torchvision.ops import roi_align
        from torchvision.transforms.functional import to_tensor

        small = fit_longer_side(photo, SIDE)
        pixels = to_tensor(small)
        # Against the photo's main colour, the background and the space outside it are both zero.
        pixels -= pixels.flatten(1).median(dim=1).values[:, None, None]
        pixels = torch.cat([pixels, pixels.norm(dim=0, keepdim=True).mul(4).tanh() / 2])
        boxes = boxes / extent(photo.size, boxes) * extent(small.size, boxes)
        margin = MARGIN * (boxes[:, 2:] - boxes[:, :2])
        wider = boxes + torch.cat([-margin, margin], dim=1)
        return F.normalize(roi_align(pixels[None], [wider], self.grid, aligned=True).flatten(1))
