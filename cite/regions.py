"""The record of a photo that feature sources produce and networks consume."""

from dataclasses import dataclass, replace
from typing import Any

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
    pixels: Tensor | None = None  # (3, H, W), for a network that looks at the photo itself
    # (T, 4) in [0, 1]. Each tile's regions follow the whole view's, and are as many.
    tiles: Tensor | None = None
    descriptions: Tensor | None = None  # (N, D'): from a second encoder

    @property
    def unit_boxes(self) -> Tensor:
        return self.boxes / extent(self.size, self.boxes)

    def to(self, device: torch.device) -> Regions:
        held = {name: v for name, v in vars(self).items() if isinstance(v, Tensor)}
        moved: dict[str, Any] = {name: value.to(device) for name, value in held.items()}
        return replace(self, **moved)

    @property
    def views(self) -> Tensor:
        """(1 + T, 4) in [0, 1]: the whole photo, and its tiles."""
        whole = self.boxes.new_tensor([[0, 0, 1, 1]])
        return whole if self.tiles is None else torch.cat([whole, self.tiles])

    @property
    def view_boxes(self) -> Tensor:
        """Each box in [0, 1] of the view that it was found in."""
        if self.tiles is None:
            return self.unit_boxes
        near, far = self.views[:, None].chunk(2, dim=2)
        corners = self.unit_boxes.view(len(near), -1, 2)
        return ((corners - near) / (far - near)).view(-1, 4)

    def untiled(self) -> Regions:
        if self.tiles is None:
            return self
        count = len(self.boxes) // len(self.views)
        boxes, features = self.boxes[:count], self.features[:count]
        descriptions = None if self.descriptions is None else self.descriptions[:count]
        return Regions(boxes, features, self.size, self.pixels, None, descriptions)

    def resized(self, size: Size) -> Regions:
        """The same regions on a copy of the photo at another size."""
        if size == self.size:
            return self
        return replace(self, boxes=self.unit_boxes * extent(size, self.boxes), size=size)

    def joined(self, other: Regions) -> Regions:
        boxes = torch.cat([self.boxes, other.boxes])
        return Regions(boxes, torch.cat([self.features, other.features]), self.size)
