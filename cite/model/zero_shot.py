"""The untrained detector, as a network with no parameters."""

from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from cite.abilities import Can
from cite.model.assignments import Assignment, ByHash
from cite.model.base import NETWORKS, Architecture, Network
from cite.model.records import Outputs, Queries, Sizes
from cite.model.shortlist import dot_with_regions
from cite.phrases import Phrases

NEEDS_DETECTOR = "model={} needs a detector's features. Use recipe=detector, or another model."


def detector_logits(
    phrases: Phrases, features: Tensor, photo_of: Tensor, phrase_of: Tensor
) -> Tensor:
    """For (photo, phrase) pairs in photo order, and features (photos, R, D) -> (pairs, R)."""
    with torch.autocast(features.device.type, enabled=False):
        return dot_with_regions(phrases.keys[phrase_of].float(), features, photo_of)


@NETWORKS.register("zero_shot")
class ZeroShot(Architecture):
    trains_on: ClassVar[Literal["queries", "pairs"] | None] = None

    def build(self, sizes: Sizes, assignment: Assignment) -> Network:
        return ZeroShotNetwork()

    def needs(self) -> dict[Can, str]:
        return {Can.SCORE_REGIONS: NEEDS_DETECTOR.format(self.name)}


class ZeroShotNetwork(Network):
    def __init__(self) -> None:
        super().__init__()
        self.assigner = ByHash(1, 0)

    def forward(self, queries: Queries) -> Outputs:
        """The best box stands for the phrase's presence, so each score is the detector's own."""
        features = torch.stack([photo.features for photo in queries.photos]).float()
        logits = detector_logits(queries.phrases, features, queries.photo_of, queries.phrase_of)
        best = logits.amax(1)
        relative = F.logsigmoid(logits) - F.logsigmoid(best)[:, None]
        return Outputs(queries.proposals()[0], relative, best)
