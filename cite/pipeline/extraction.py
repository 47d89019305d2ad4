"""Fill the cache for some splits, with a progress bar."""

import logging
import random
from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import chain, islice

import numpy as np

from cite import ranks
from cite.datasets import Dataset
from cite.errors import PhotoError, catching, in_bytes
from cite.images import read_photo
from cite.pipeline.photos import Photos, may_pass_over, pass_over
from cite.pipeline.region_store import RegionStore, Request
from cite.runtime import map_on_cores, progress
from cite.storage import Tensors

log = logging.getLogger(__name__)

PROBES = 3  # photos that are encoded to learn the size of an entry
ROUND = 256  # photos

Job = tuple[int, int]  # a split, and a photo's place in it


def request_for(dataset: Dataset, photos: Photos, place: int, with_truth: bool) -> Request:
    sample = photos.samples[place]
    return Request(sample, dataset.photo_path(sample), photos.digests[place].decode(), with_truth)


def extract(dataset: Dataset, store: RegionStore, splits: Sequence[tuple[Photos, bool]]) -> None:
    """Compute what is not cached for each (photos, with_truth), and set aside unreadable photos."""

    def request(job: Job) -> Request:
        photos, with_truth = splits[job[0]]
        return request_for(dataset, photos, job[1], with_truth)

    jobs = [
        (split, place)
        for split, (photos, _) in enumerate(splits)
        for place in range(len(photos.samples))
    ]
    checks = progress(ranks.share(jobs), "Checking the cache", "photo")
    pending = [job for job in checks if not store.has(request(job))]
    failures = []
    outcomes = _fill(store, request, pending)
    # In rounds, so that every process soon hears of a photo that stops the run.
    for _ in range(0, max(ranks.gather(len(pending))), ROUND):
        fatal = False
        for job, error in islice(outcomes, ROUND):
            if error:
                failures.append((job, str(error)))
                if fatal := not may_pass_over(dataset, request(job).sample):
                    break
        if any(ranks.gather(fatal)):
            break
    outcomes.close()

    readable = [np.ones(len(photos.samples), bool) for photos, _ in splits]
    for (split, place), message in sorted(chain(*ranks.gather(failures))):
        photos = splits[split][0]
        pass_over(dataset, photos, photos.samples[place], PhotoError(message))
        readable[split][place] = False
    for (photos, _), chosen in zip(splits, readable, strict=True):
        photos.keep(chosen)


def _fill(
    store: RegionStore, request: Callable[[Job], Request], pending: list[Job]
) -> Generator[tuple[Job, PhotoError | None]]:
    def fill(job: Job) -> None:
        wanted = request(job)
        if store.storage == "none":
            read_photo(wanted.path)  # only to find the unreadable ones before training does
        elif not store.has(wanted):  # another run may have got here first
            store.compute(wanted)

    if not pending:
        return
    # In an order of its own, so that runs which share a cache share the work.
    random.Random().shuffle(pending)
    store.prepare()
    if store.storage != "none":
        probes = map_on_cores(
            catching(lambda job: store.compute(request(job), False)), pending[:PROBES]
        )
        photos = len(pending) * ranks.count()
        needed = largest_entry(probes) * photos
        store.cache.require_space(needed)
        log.info(f"Encoding {photos:,} photos: {in_bytes(needed)} in {store.cache.folder}")
    label = "Checking photos" if store.storage == "none" else "Encoding photos"
    outcomes = progress(map_on_cores(catching(fill), pending), label, "photo", len(pending))
    for outcome, job in zip(outcomes, pending, strict=True):
        yield job, outcome


def largest_entry(computed: Iterable[list[Tensors] | PhotoError]) -> int:
    """The bytes that the largest of these photos takes in the cache."""
    sizes = (
        sum(tensor.nbytes for entry in entries for tensor in entry.values())
        for entries in computed
        if not isinstance(entries, PhotoError)
    )
    return max(sizes, default=0)
