"""The record of a photo that feature sources produce and networks consume."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cite.boxes import Size, extent

HALF_MAX = torch.finfo(torch.half).max


def two_bytes(features: Tensor) -> Tensor:
    """Round as the cache does, so that live and cached features are the same."""
    return features.detach().clamp(-HALF_MAX, HALF_MAX).half().cpu()


@dataclass
class Regions:
    """One photo's candidate boxes, each with a feature vector."""

    boxes: Tensor  # (N, 4) float32 pixels
    features: Tensor  # (N, D); D is 0 before a region encoder has run
    size: Size
    pixels: Tensor | None = None  # the backbone's input, while that is being fine-tuned

    @property
    def unit_boxes(self) -> Tensor:
        return self.boxes / extent(self.size, self.boxes)

    def to(self, device: torch.device) -> Regions:
        pixels = None if self.pixels is None else self.pixels.to(device)
        return Regions(self.boxes.to(device), self.features.to(device), self.size, pixels)

    def resized(self, size: Size) -> Regions:
        """The same regions on a copy of the photo at another size."""
        if size == self.size:
            return self
        return Regions(self.unit_boxes * extent(size, self.boxes), self.features, size)

    def joined(self, other: Regions) -> Regions:
        boxes = torch.cat([self.boxes, other.boxes])
        return Regions(boxes, torch.cat([self.features, other.features]), self.size)
