"""The proposer, region encoder and phrase encoder that one model uses together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from cite.errors import CiteError
from cite.features.base import (
    PROPOSERS,
    REGION_ENCODERS,
    TEXT_ENCODERS,
    Encoder,
    Proposer,
    RegionEncoder,
    TextEncoder,
)
from cite.features.detector import Detector
from cite.regions import Regions
from cite.registry import parse

GROUPS = ("proposals", "regions", "text")
HALF_MAX = torch.finfo(torch.half).max

EncoderSettings = Mapping[str, Mapping[str, Any]]


@dataclass
class Encoders:
    proposer: Proposer
    regions: RegionEncoder | None  # None where the proposals come with their features
    text: TextEncoder

    @classmethod
    def build(cls, settings: EncoderSettings, device: torch.device) -> "Encoders":
        """`settings` holds either "detector", or "proposals", "regions" and "text"."""
        if "detector" in settings:
            detector = parse(Detector, dict(settings["detector"]), "detector")
            encoders = cls(detector, None, detector)
        elif settings.keys() != set(GROUPS):
            raise CiteError(f"encoders must be a detector, or {', '.join(GROUPS)}.")
        else:
            encoders = cls(
                PROPOSERS.build(settings["proposals"]),
                REGION_ENCODERS.build(settings["regions"]),
                TEXT_ENCODERS.build(settings["text"]),
            )
        for part in encoders.parts.values():
            part.use(device)
        return encoders

    @property
    def parts(self) -> dict[str, Encoder]:
        if self.regions is None:
            return {"detector": self.proposer}
        return dict(zip(GROUPS, (self.proposer, self.regions, self.text), strict=True))

    def prepare(self) -> None:
        for part in self.parts.values():
            part.prepare()

    def encode_photo(self, photo: Image.Image, photo_id: str) -> Regions:
        proposals = self.proposer.propose(photo, photo_id)
        if self.regions is None:
            return proposals
        return Regions(proposals.boxes, self.encode_boxes(photo, proposals.boxes), photo.size)

    def encode_boxes(self, photo: Image.Image, boxes: Tensor) -> Tensor:
        if self.regions is None:
            raise CiteError("A detector has features for its own boxes only.")
        return _as_stored(self.regions.encode(photo, boxes))

    def encode_phrases(self, canonical: Sequence[str]) -> Tensor:
        return _as_stored(self.text.encode_phrases(canonical))


def _as_stored(features: Tensor) -> Tensor:
    """Round as the cache does, so that live and cached features are the same."""
    return features.detach().clamp(-HALF_MAX, HALF_MAX).half().cpu()
