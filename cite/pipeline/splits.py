"""From a data set and encoders to splits with features, in the order that fails soonest."""

import logging
from collections.abc import Sequence
from functools import partial

from cite.datasets import Dataset
from cite.datasets.hdf5 import Hdf5
from cite.errors import CiteError
from cite.features import Encoders
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.cache import Cache, Storage
from cite.pipeline.extraction import extract, request_for
from cite.pipeline.hdf5_store import Hdf5Store
from cite.pipeline.index import Index
from cite.pipeline.photos import Photos, find_photos, identify_photos, listed_photos
from cite.pipeline.phrase_store import PhraseTable
from cite.pipeline.region_store import RegionStore
from cite.regions import Regions

log = logging.getLogger(__name__)


def open_photos(dataset: Dataset, index: Index, splits: Sequence[str]) -> dict[str, Photos]:
    """List and check the splits' photos. This is quick, and encodes nothing."""
    for note, count in index.notes.items():
        log.info(f"Annotations: {count:,} {note}")
    opened = {split: listed_photos(dataset, index, split) for split in splits}
    if not isinstance(dataset, Hdf5):
        for step in (find_photos, identify_photos):
            for photos in opened.values():
                step(dataset, photos)
    require_photos(dataset, opened)
    return opened


def require_photos(dataset: Dataset, opened: dict[str, Photos]) -> None:
    for split, photos in opened.items():
        if not len(photos.samples):
            raise CiteError(
                f"The {split} split of {dataset.root} has no usable photo with a phrase."
            )


def join_features(
    dataset: Dataset,
    opened: dict[str, Photos],
    encoders: Encoders | None,
    text_state: str,
    cache: Cache,
    storage: Storage,
    truth_in_train: bool = False,
) -> dict[str, FeatureSplit]:
    """Encode whatever the cache lacks. `text_state` is a digest of the fitted phrase encoder."""
    if isinstance(dataset, Hdf5) != (encoders is None):
        raise CiteError(
            "A model trained on HDF5 features works on dataset=hdf5 only, and no other model does."
        )
    if isinstance(dataset, Hdf5):
        return {split: _from_hdf5(dataset, photos) for split, photos in opened.items()}
    assert encoders is not None
    store = RegionStore(encoders, cache, storage)
    with_truth = {split: truth_in_train and split == "train" for split in opened}
    extract(dataset, store, [(photos, with_truth[split]) for split, photos in opened.items()])
    require_photos(dataset, opened)
    return {
        split: FeatureSplit(
            photos,
            partial(_stored_regions, dataset, store, photos, with_truth[split]),
            PhraseTable(encoders, text_state, photos.samples, cache),
        )
        for split, photos in opened.items()
    }


def _stored_regions(
    dataset: Dataset, store: RegionStore, photos: Photos, with_truth: bool, place: int
) -> Regions:
    return store.get(request_for(dataset, photos, place, with_truth))


def _from_hdf5(dataset: Hdf5, photos: Photos) -> FeatureSplit:
    store = Hdf5Store(dataset.path(photos.split), dataset.normalise)
    return FeatureSplit(photos, partial(_hdf5_regions, store, photos), store)


def _hdf5_regions(store: Hdf5Store, photos: Photos, place: int) -> Regions:
    return store.regions(photos.samples[place].id)
