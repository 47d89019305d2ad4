"""Count a data set and list its faults, before any long work."""

import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from cite.datasets import Dataset, Sample
from cite.drawing import PALETTE, Mark, draw_sheet, save_picture
from cite.errors import PhotoError
from cite.features import FeatureSource
from cite.images import read_photo
from cite.pipeline.cache import Storage, pack_regions
from cite.pipeline.index import Index, Samples
from cite.pipeline.photos import box_faults, same_shape
from cite.runtime import MAX_WORKERS, map_on_cores, progress
from cite.storage import file_digest

FAULTS = ("missing_images", "unreadable_images", "size_mismatches", "clipped_boxes", "empty_boxes")
LISTED = 20  # examples of each fault
SHEET_PHOTOS = 16
SHEET_PHRASES = 3
TIMED_PHOTOS = 2  # a core


class Inspection(NamedTuple):
    sample: Sample
    digest: str | None  # of a readable file
    faults: list[tuple[str, str]]  # the kind, and what to show


def check_dataset(dataset: Dataset, index: Index, sheet: Path) -> dict[str, Any]:
    published = dataset.published_counts()
    splits, readable = {}, []
    owners: dict[str, dict[str, str]] = defaultdict(dict)  # a photo -> its id in each split
    expected = {
        split: Samples(Path(), np.zeros((0, 4), int)) for split in published.get("images", ())
    }
    for split, samples in (expected | index.splits).items():
        counts = dict.fromkeys((*FAULTS, "absent_phrases"), 0)
        examples: dict[str, list[str]] = defaultdict(list)
        at_hand = []
        for place, (sample, digest, faults) in enumerate(_inspect_all(dataset, samples, split)):
            counts["absent_phrases"] += sum(not phrase.boxes for phrase in sample.phrases)
            for kind, shown in faults:
                counts[kind] += 1
                if counts[kind] <= LISTED:
                    examples[kind].append(shown)
            owners[digest or f"{sample.origin}/{sample.file or sample.id}"][split] = sample.id
            if digest and sample.phrases:
                at_hand.append(place)
        readable += [(samples, place) for place in at_hand]
        splits[split] = {
            "images": len(samples),
            "phrases": int(samples.phrase_counts.sum()),
            "images_without_phrases": int((samples.phrase_counts == 0).sum()),
            "published": {what: known[split] for what, known in published.items()},
            **counts,
            "examples": examples,
        }
    shared = [ids for ids in owners.values() if len(ids) > 1]
    chosen = np.random.default_rng(0).permutation(len(readable))[:SHEET_PHOTOS]
    if len(chosen):
        samples_shown = (readable[at][0][readable[at][1]] for at in chosen)
        save_picture(draw_sheet(_tile(dataset, sample) for sample in samples_shown), sheet)
    return {
        "dataset": dataset.name,
        "splits": splits,
        "shared_images": len(shared),
        "shared_examples": shared[:LISTED],
        "notes": index.notes,
        "sheet": str(sheet) if len(chosen) else None,
    }


def _inspect_all(dataset: Dataset, samples: Samples, split: str) -> Iterator[Inspection]:
    inspections = map_on_cores(lambda sample: _inspect(dataset, sample), samples)
    yield from progress(inspections, f"Checking {split}", "photo", len(samples))


def _inspect(dataset: Dataset, sample: Sample) -> Inspection:
    faults, digest, size = [], None, sample.size
    if not dataset.has_photos:
        pass
    elif not (path := dataset.photo_path(sample)).is_file():
        faults.append(("missing_images", str(path)))
    else:
        try:
            actual = read_photo(path).size
            digest, size = file_digest(path), size or actual
            if not same_shape(actual, size):
                faults.append(("size_mismatches", f"{path} is {actual}, annotated as {size}"))
        except PhotoError as error:
            faults.append(("unreadable_images", str(error)))
    return Inspection(sample, digest, [*faults, *box_faults(sample, size)])


def _tile(dataset: Dataset, sample: Sample) -> tuple[Image.Image, list[Mark]]:
    photo = read_photo(dataset.photo_path(sample))
    distinct = {str(phrase.targets): phrase for phrase in reversed(sample.phrases)}
    marks = [
        Mark(box, phrase.text if number == 0 else "", colour)
        for phrase, colour in zip(
            reversed(distinct.values()), PALETTE[:SHEET_PHRASES], strict=False
        )
        for number, box in enumerate(phrase.targets)
    ]
    return photo.resize(sample.size or photo.size), marks


def estimate_cache(
    dataset: Dataset, index: Index, source: FeatureSource, storage: Storage
) -> dict[str, Any]:
    """Encode a few photos (or, without any, made-up ones) and scale up to an empty cache."""
    count = TIMED_PHOTOS * min(torch.get_num_threads(), MAX_WORKERS)
    first = (
        sample
        for samples in index.splits.values()
        for sample in samples.select(np.arange(min(len(samples), count)))
    )
    samples = list(first)[:count]

    def encode(sample: Sample) -> int:
        try:
            photo = read_photo(dataset.photo_path(sample))
        except PhotoError:
            blocks = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
            photo = Image.fromarray(blocks).resize((500, 375), Image.Resampling.NEAREST)
        entry = pack_regions(source.encode_photo(photo, sample.id), storage)
        return sum(tensor.nbytes for tensor in entry.values())

    source.prepare()
    start = time.perf_counter()
    size = max(map_on_cores(encode, samples))
    seconds = (time.perf_counter() - start) / len(samples)
    photos = sum(int((split.phrase_counts > 0).sum()) for split in index.splits.values())
    return {
        "images": photos,
        "bytes": 0 if storage == "none" else size * photos,
        "seconds": seconds * photos,
    }
