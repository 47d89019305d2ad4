"""Fine-tune the region backbone together with the network above it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cite.datasets import Dataset
from cite.features.backbones import Backbone, finished
from cite.images import read_photo
from cite.model import Network, Outputs, Pairs, Queries
from cite.pipeline.batches import FeatureSplit
from cite.regions import Regions
from cite.storage import write_tensors


class EndToEnd(Network):
    """Takes batches that carry pixels, and computes their features instead of reading them."""

    def __init__(self, head: Network, encoder: Backbone, rate: float) -> None:
        super().__init__()
        self.head = head
        self.normalise = encoder.normalise
        self.backbone = encoder.trainable()
        self.rate = rate

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()  # one photo at a time gives batch norm no statistics
        return self

    def features(self, pixels: Tensor | None, unit_boxes: Tensor) -> Tensor:
        assert pixels is not None
        return finished(self.backbone(pixels[None], unit_boxes), self.normalise)

    def encoded(self, queries: Queries) -> Queries:
        photos = [
            replace(photo, features=self.features(photo.pixels, photo.unit_boxes))
            for photo in queries.photos
        ]
        return replace(queries, photos=photos)

    def forward(self, queries: Queries) -> Outputs:
        return self.head(self.encoded(queries))

    def forward_training(self, batch: Pairs | Queries) -> Any:
        if isinstance(batch, Queries):
            return self.head.forward_training(self.encoded(batch))
        photos = zip(batch.pixels, batch.unit_boxes.split(list(batch.counts)), strict=True)
        rows = [self.features(pixels, boxes) for pixels, boxes in photos if len(boxes)]
        regions = torch.cat(rows) if rows else batch.regions
        return self.head.forward_training(replace(batch, regions=regions))

    @property
    def reads_captions(self) -> bool:
        return self.head.reads_captions

    def votes(self) -> bool:
        return self.head.votes()

    def parameter_groups(self) -> list[dict[str, Any]]:
        tuned = [weight for weight in self.backbone.parameters() if weight.requires_grad]
        return [*self.head.parameter_groups(), {"params": tuned, "lr": self.rate}]

    def save_backbone(self, path: Path) -> None:
        write_tensors(path, self.backbone.state_dict())


def with_pixels(encoder: Backbone, dataset: Dataset, split: FeatureSplit) -> FeatureSplit:
    return replace(split, regions=partial(_regions_with_pixels, encoder, dataset, split))


def _regions_with_pixels(
    encoder: Backbone, dataset: Dataset, split: FeatureSplit, place: int
) -> Regions:
    photo = read_photo(dataset.photo_path(split.photos.samples[place]))
    return replace(split.regions(place), pixels=encoder.pixels(photo))
