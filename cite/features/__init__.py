"""Sources of features, and the encoders inside them. They know no data set and no cache."""

from cite.abilities import Can
from cite.features import detector, edge_boxes, encoders, hglmm, pixels, proposal_files, stored
from cite.features.base import (
    PROPOSERS,
    REGION_ENCODERS,
    TEXT_ENCODERS,
    Corpus,
    Proposer,
    RegionEncoder,
    TextEncoder,
)
from cite.features.source import FEATURES, FeatureSource
from cite.phrases import Phrases
from cite.regions import Regions

__all__ = ["FEATURES", "Can", "FeatureSource", "Phrases", "Regions"]
__all__ += ["PROPOSERS", "REGION_ENCODERS", "TEXT_ENCODERS"]
__all__ += ["Corpus", "Proposer", "RegionEncoder", "TextEncoder"]
__all__ += ["detector", "edge_boxes", "encoders", "hglmm", "pixels", "proposal_files", "stored"]
