"""From a data set and a feature source to splits with features, in the order that fails soonest."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from cite.boxes import enclose
from cite.datasets import Dataset
from cite.errors import CiteError
from cite.features import Can, FeatureSource
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.cache import Cache, Storage
from cite.pipeline.extraction import extract, request_for
from cite.pipeline.index import Index
from cite.pipeline.photos import Photos, find_photos, identify_photos, listed_photos
from cite.pipeline.phrase_store import PhraseStore, distinct_phrases, phrase_table
from cite.pipeline.region_store import RegionStore, open_store
from cite.regions import Regions
from cite.tiles import NO_DETAIL, Detail

log = logging.getLogger(__name__)


def open_photos(
    dataset: Dataset, index: Index, splits: Sequence[str], backgrounds: bool = False
) -> dict[str, Photos]:
    """List and check the splits' photos. This is quick, and encodes nothing."""
    for note, count in index.notes.items():
        log.info(f"Annotations: {count:,} {note}")
    opened = {split: listed_photos(dataset, index, split, backgrounds) for split in splits}
    if dataset.has_photos:
        for step in (find_photos, identify_photos):
            for photos in opened.values():
                step(dataset, photos)
    require_photos(dataset, opened)
    return opened


def require_photos(dataset: Dataset, opened: dict[str, Photos]) -> None:
    for split, photos in opened.items():
        if not photos.samples.phrase_counts.any():
            raise CiteError(f"{dataset.label} has no usable photo with a phrase in {split}.")


def require_fit(dataset: Dataset, source: FeatureSource) -> None:
    if dataset.has_photos != (Can.ENCODE_PHOTOS in source.can):
        raise CiteError(
            "A model of stored features works on dataset=hdf5 only, and no other model does: "
            "those files hold finished features and no photos."
        )


def join_features(
    dataset: Dataset,
    opened: dict[str, Photos],
    source: FeatureSource,
    text_state: str,
    cache: Cache,
    storage: Storage,
    truth_in_train: bool = False,
    detail: Detail = NO_DETAIL,
    with_phrases: bool = True,
) -> dict[str, FeatureSplit]:
    """Encode whatever the cache lacks. `text_state` is a digest of the source's fitted state."""
    require_fit(dataset, source)
    if not dataset.has_photos:
        readers = {split: source.with_reader(dataset.feature_reader(split)) for split in opened}
        return {
            split: FeatureSplit(
                photos,
                partial(_looked_up, readers[split], photos),
                PhraseStore(readers[split], complete=True),
            )
            for split, photos in opened.items()
        }
    store = open_store(source, cache, storage, detail)
    add_truth = truth_in_train and Can.ENCODE_BOXES in source.can
    with_truth = {split: add_truth and split == "train" for split in opened}
    extract(dataset, store, [(photos, with_truth[split]) for split, photos in opened.items()])
    require_photos(dataset, opened)
    return {
        split: FeatureSplit(
            photos,
            partial(_encoded, dataset, store, photos, with_truth[split]),
            phrase_table(source, text_state, distinct_phrases(photos.samples, source), cache)
            if with_phrases
            else PhraseStore(source),
        )
        for split, photos in opened.items()
    }


def _encoded(
    dataset: Dataset, store: RegionStore, photos: Photos, with_truth: bool, place: int
) -> Regions:
    return store.get(request_for(dataset, photos, place, with_truth))


def _looked_up(source: FeatureSource, photos: Photos, place: int) -> Regions:
    """In a frame that holds the annotated boxes too, so that none is clipped."""
    sample = photos.samples[place]
    regions = source.look_up(sample.id)
    *_, width, height = enclose(
        [(0, 0, *regions.size), *(b for p in sample.phrases for b in p.boxes)]
    )
    return replace(regions, size=(math.ceil(width), math.ceil(height)))
