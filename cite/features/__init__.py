"""Proposers, region encoders and phrase encoders. They know no data set and no cache."""

from cite.features import backbones, edge_boxes, hglmm, pixels, proposal_files
from cite.features.base import (
    PROPOSERS,
    REGION_ENCODERS,
    TEXT_ENCODERS,
    Corpus,
    Proposer,
    RegionEncoder,
    TextEncoder,
)
from cite.features.encoders import Encoders

__all__ = [
    "PROPOSERS",
    "REGION_ENCODERS",
    "TEXT_ENCODERS",
    "Corpus",
    "Encoders",
    "Proposer",
    "RegionEncoder",
    "TextEncoder",
    "backbones",
    "edge_boxes",
    "hglmm",
    "pixels",
    "proposal_files",
]
