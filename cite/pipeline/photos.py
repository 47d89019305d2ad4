"""Decide which of a split's photos a run uses, before any long work starts."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from cite.boxes import Size
from cite.datasets import Dataset, Sample
from cite.errors import CiteError, PhotoError, first_few
from cite.images import photo_size
from cite.pipeline.index import Index, Samples
from cite.runtime import progress
from cite.storage import file_digest

log = logging.getLogger(__name__)


@dataclass
class Photos:
    """A split's photos that have phrases and are at hand."""

    split: str
    samples: Samples
    digests: np.ndarray = field(default_factory=lambda: np.empty(0, "S32"))  # of their files
    unreadable: list[Sample] = field(default_factory=list)  # in an evaluation, these are misses
    faulty_boxes: Counter[str] = field(default_factory=Counter)
    skipped_images: int = 0
    skipped_phrases: int = 0
    shared_images: int = 0  # left out of train since val or test has the file, or the reverse

    @property
    def marks(self) -> np.ndarray:
        """A short digest of each file."""
        return np.array([int(digest[:15], 16) for digest in self.digests], np.int64)

    def keep(self, chosen: np.ndarray) -> None:
        self.samples, self.digests = self.samples.select(chosen), self.digests[chosen]

    def leave_out(self, marks: np.ndarray) -> int:
        """The photos whose files the other side of a split has. Gives their number."""
        shared = np.isin(self.marks, marks)
        if shared.any():
            self.keep(~shared)
        self.shared_images = int(shared.sum())
        return self.shared_images


def listed_photos(dataset: Dataset, index: Index, split: str, backgrounds: bool = False) -> Photos:
    """The photos with phrases; of the train split, the seeded share that the user asked for.

    `backgrounds` adds those whose labels say that they show no object.
    """
    if split not in index.splits:
        found = ", ".join(index.splits) or "none"
        raise CiteError(f"{dataset.label} has no {split} split (it has: {found}).")
    samples = index.splits[split]
    listed = samples.phrase_counts > 0
    if backgrounds:
        listed[~listed] = [sample.exhaustive for sample in samples.select(~listed)]
    samples = samples.select(listed)
    if split == "train":
        chosen = np.zeros(len(samples), bool)
        for origin, places in samples.places_by_origin().items():
            member = dataset.members()[origin].dataset
            share = math.ceil(len(places) * member.train_fraction)
            order = np.random.default_rng(member.seed).permutation(len(places))
            chosen[places[order[: min(share, member.train_photos or share)]]] = True
        samples = samples.select(chosen)
    return Photos(split, samples)


def find_photos(dataset: Dataset, photos: Photos) -> None:
    """Stop at missing photos, or leave them out if the user has asked for that."""
    paths = (dataset.photo_path(sample) for sample in photos.samples)
    missing = {place: path for place, path in enumerate(paths) if not path.is_file()}
    if not missing:
        return
    counts = f"{len(missing):,} of the {len(photos.samples):,} {photos.split} photos"
    if not all(dataset.owner(photos.samples[place]).skip_missing for place in missing):
        raise CiteError(
            f"{counts} are missing: {first_few(list(missing.values()), 2)}. Add them, set "
            "dataset.images to their folder, or leave them out with dataset.skip_missing=true."
        )
    log.warning(f"Skipping {counts}, which are missing.")
    present = np.ones(len(photos.samples), bool)
    present[list(missing)] = False
    photos.skipped_images = len(missing)
    photos.skipped_phrases = int(photos.samples.phrase_counts[~present].sum())
    photos.samples = photos.samples.select(present)


def identify_photos(dataset: Dataset, photos: Photos) -> None:
    """Digest each file, and check its header against the annotations."""
    photos.digests = np.zeros(len(photos.samples), "S32")
    samples = progress(photos.samples, f"Reading {photos.split} photos", "photo")
    for place, sample in enumerate(samples):
        path = dataset.photo_path(sample)
        try:
            size = photo_size(path)
            if sample.size and not same_shape(size, sample.size):
                turned = same_shape(size[::-1], sample.size)
                raise PhotoError(
                    f"{path} is {size[0]} x {size[1]}, but its boxes were drawn on a photo of "
                    f"{sample.size[0]} x {sample.size[1]}."
                    + " Its EXIF tag may turn it, which the labelling tool ignored."
                    * turned
                )
            photos.digests[place] = file_digest(path)
            photos.faulty_boxes.update(kind for kind, _ in box_faults(sample, sample.size or size))
        except PhotoError as error:
            pass_over(dataset, photos, sample, error)
    photos.keep(photos.digests != b"")
    if count := photos.faulty_boxes.total():
        log.warning(
            f"{count:,} {photos.split} boxes are empty or reach past their photo, "
            "and are clipped. `cite check` lists them."
        )


def may_pass_over(dataset: Dataset, sample: Sample) -> bool:
    owner = dataset.owner(sample)
    return owner.skip_unreadable or sample.id in owner.known_unreadable


def pass_over(dataset: Dataset, photos: Photos, sample: Sample, error: PhotoError) -> None:
    """Record an unreadable photo if the run may go on without it, and otherwise stop."""
    if not may_pass_over(dataset, sample):
        raise PhotoError(
            f"{error} To go on without it, set dataset.skip_unreadable=true."
        ) from error
    outcome = "left out of training" if photos.split == "train" else "counted as misses"
    log.warning(f"{error} Its {len(sample.phrases)} phrases are {outcome}.")
    photos.unreadable.append(sample)


def same_shape(size: Size, annotated: Size) -> bool:
    """Whether a photo is the annotated one or a scaled copy, up to rounding."""
    slack = 1.5 * max(*size, *annotated)
    return abs(size[0] * annotated[1] - size[1] * annotated[0]) <= slack


def box_faults(sample: Sample, size: Size | None) -> Iterator[tuple[str, str]]:
    width, height = size or (np.inf, np.inf)
    for phrase in sample.phrases:
        for x0, y0, x1, y1 in phrase.boxes:
            empty = min(x1, width) <= max(x0, 0) or min(y1, height) <= max(y0, 0)
            if empty or min(x0, y0, width - x1, height - y1) < -0.5:
                shown = f"{sample.id}: {phrase.text!r} at [{x0:g}, {y0:g}, {x1:g}, {y1:g}]"
                yield "empty_boxes" if empty else "clipped_boxes", shown


def leave_out_shared(train: Photos, held_out: list[Photos]) -> None:
    """Keep a photo out of training if the same file is also evaluated on."""
    if count := train.leave_out(np.concatenate([photos.marks for photos in held_out])):
        log.warning(f"{count:,} train photos are also in val or test, and are not trained on.")


def leave_out_trained(photos: Photos, trained_on: np.ndarray) -> None:
    """Keep a photo out of val and test if the model has learned from the same file."""
    is_held_out = photos.split != "train"
    if is_held_out and photos.leave_out(trained_on) and not photos.samples.phrase_counts.any():
        raise CiteError(
            f"The model was trained on all these {photos.split} photos, so they would say nothing "
            "about new ones. Give it others, or score them as split=train."
        )
