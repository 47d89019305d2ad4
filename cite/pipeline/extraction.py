"""Fill the cache for some splits, with a progress bar."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from cite.datasets import Dataset
from cite.errors import PhotoError
from cite.images import read_photo
from cite.pipeline.photos import Photos, pass_over
from cite.pipeline.region_store import RegionStore, Request
from cite.runtime import map_on_cores
from cite.storage import Tensors

log = logging.getLogger(__name__)

PROBES = 3  # photos that are encoded to learn the size of an entry

Result = TypeVar("Result")


def request_for(dataset: Dataset, photos: Photos, place: int, with_truth: bool) -> Request:
    sample = photos.samples[place]
    return Request(sample, dataset.photo_path(sample), photos.digests[place].decode(), with_truth)


def extract(dataset: Dataset, store: RegionStore, splits: Sequence[tuple[Photos, bool]]) -> None:
    """Compute what is not cached for each (photos, with_truth), and set aside unreadable photos."""

    def request(job: Sequence[int]) -> Request:
        photos, with_truth = splits[job[0]]
        return request_for(dataset, photos, job[1], with_truth)

    def fill(job: Sequence[int]) -> None:
        wanted = request(job)
        if store.storage == "none":
            read_photo(wanted.path)  # only to find the unreadable ones before training does
        elif not store.has(wanted):  # another run may have got here first
            store.compute(wanted)

    jobs = [
        (split, place)
        for split, (photos, _) in enumerate(splits)
        for place in range(len(photos.samples))
    ]
    checks = tqdm(jobs, "Checking the cache", unit="photo", delay=3)
    pending = np.array([job for job in checks if not store.has(request(job))])
    if not len(pending):
        return
    # In an order of its own, so that runs which share a cache share the work.
    np.random.default_rng().shuffle(pending)
    store.encoders.prepare()
    if store.storage != "none":
        probes = map_on_cores(
            _catching(lambda job: store.compute(request(job), False)), pending[:PROBES]
        )
        needed = largest_entry(probes) * len(pending)
        store.cache.require_space(needed)
        log.info(
            f"Encoding {len(pending):,} photos: {needed / 1e9:,.2f} GB in {store.cache.folder}"
        )

    readable = [np.ones(len(photos.samples), bool) for photos, _ in splits]
    label = "Checking photos" if store.storage == "none" else "Encoding photos"
    outcomes = tqdm(
        map_on_cores(_catching(fill), pending),
        label,
        len(pending),
        unit="photo",
        smoothing=0.02,
        mininterval=1,
    )
    for outcome, (split, place) in zip(outcomes, pending, strict=True):
        if outcome is not None:
            photos = splits[split][0]
            pass_over(dataset, photos, photos.samples[place], outcome)
            readable[split][place] = False
    for (photos, _), chosen in zip(splits, readable, strict=True):
        photos.keep(chosen)


def largest_entry(computed: Iterable[list[Tensors] | PhotoError]) -> int:
    """The bytes that the largest of these photos takes in the cache."""
    sizes = (
        sum(tensor.nbytes for entry in entries for tensor in entry.values())
        for entries in computed
        if not isinstance(entries, PhotoError)
    )
    return max(sizes, default=0)


def _catching(
    work: Callable[[Sequence[int]], Result],
) -> Callable[[Sequence[int]], Result | PhotoError]:
    def attempt(job: Sequence[int]) -> Result | PhotoError:
        try:
            return work(job)
        except PhotoError as error:
            return error

    return attempt
