"""The untrained detector, as a network with no parameters."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cite.abilities import Can
from cite.boxes import area
from cite.model.assignments import Assignment, ByHash
from cite.model.base import NETWORKS, Architecture, Network, TrainsOn
from cite.model.records import Instances, Outputs, Queries, Sizes
from cite.model.shortlist import dot_with_regions
from cite.phrases import Phrases

NOTHING = -1e4  # the logit of an empty box
NEEDS_DETECTOR = "model={} needs a detector's features. Use recipe=detector, or another model."


def detector_logits(
    phrases: Phrases, features: Tensor, photo_of: Tensor, phrase_of: Tensor
) -> Tensor:
    """For (photo, phrase) pairs in photo order, and features (photos, R, D) -> (pairs, R)."""
    with torch.autocast(features.device.type, enabled=False):
        return dot_with_regions(phrases.keys[phrase_of].float(), features, photo_of)


@NETWORKS.register("zero_shot")
class ZeroShot(Architecture):
    trains_on: ClassVar[TrainsOn] = None

    def build(self, sizes: Sizes, assignment: Assignment) -> Network:
        return ZeroShotNetwork()

    def needs(self) -> dict[Can, str]:
        return {Can.SCORE_REGIONS: NEEDS_DETECTOR.format(self.name)}


class ZeroShotNetwork(Network):
    def __init__(self) -> None:
        super().__init__()
        self.assigner = ByHash(1, 0)

    def instances(self, queries: Queries) -> Instances:
        features = pad_sequence([photo.features for photo in queries.photos], True).float()
        logits = detector_logits(queries.phrases, features, queries.photo_of, queries.phrase_of)
        boxes, _ = queries.proposals()
        return Instances(boxes, logits.where(area(boxes) > 0, NOTHING), has_groups=True)

    def forward(self, queries: Queries) -> Outputs:
        return self.instances(queries).best_stands_for_presence()
