"""The untrained detector's answers, which every trained model has to beat."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from cite.datasets import Dataset
from cite.features import Encoders
from cite.model import Answers, Queries
from cite.model.shortlist import dot_with_regions
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.cache import Cache, Storage
from cite.pipeline.photos import Photos
from cite.pipeline.splits import join_features


def detector_answers(queries: Queries) -> Answers:
    """For queries whose features come from a detector; `Detector` explains their layout."""
    boxes, _ = queries.proposals()
    features = torch.stack([photo.features for photo in queries.photos]).float()
    keys = queries.phrases[queries.phrase_of, : features.shape[2]].float()
    return Answers(boxes, dot_with_regions(keys, features, queries.photo_of))


def detector_split(
    dataset: Dataset,
    photos: Photos,
    detector: Mapping[str, Any],
    cache: Cache,
    storage: Storage,
    device: torch.device,
) -> FeatureSplit:
    """The same photos and phrases with a detector's features, for a model that has other ones."""
    encoders = Encoders.build({"detector": detector}, device)
    own = replace(photos, unreadable=[])
    return join_features(dataset, {photos.split: own}, encoders, "", cache, storage)[photos.split]
