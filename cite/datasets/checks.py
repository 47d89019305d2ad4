"""What must hold for a sample, whichever reader gave it."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from cite.datasets.base import Dataset, Sample
from cite.errors import CiteError, first_few
from cite.images import SUFFIXES

LARGEST_SIDE = 500_000  # pixels; also the limit of a box's coordinates
NO_TEXT = re.compile("[\0\ud800-\udfff]")
LISTED = 10


def checked_samples(dataset: Dataset) -> Iterator[tuple[str, Sample]]:
    """As `read`. It reports all the faulty photos together, at the end."""
    faults: list[str] = []
    for split, sample in dataset.read():
        if fault := _fault_of(sample):
            files = _files_of(dataset.owner(sample), sample) if len(faults) < LISTED else ""
            faults.append(f"{files}, photo {sample.id!r:.80}: {fault}.")
        else:
            yield split, sample
    if faults:
        further = [f"{len(faults) - LISTED:,} more photos have faults."] * (len(faults) > LISTED)
        raise CiteError("\n".join(faults[:LISTED] + further))


def _fault_of(sample: Sample) -> str:
    if sample.size and not 0 < min(sample.size) <= max(sample.size) <= LARGEST_SIDE:
        return f"its size cannot be {sample.size!s:.80}"
    texts = (text for p in sample.phrases for text in (p.text, p.caption, *p.categories))
    for text in chain(texts, (text for text, _ in sample.ignored)):
        if not isinstance(text, str) or NO_TEXT.search(text):
            return f"{text!r:.80} is not text"
    boxes = (box for phrase in sample.phrases for box in phrase.boxes)
    for box in chain(boxes, (box for _, box in sample.ignored)):
        if not all(abs(value) <= LARGEST_SIDE for value in box):
            return f"{list(box)!s:.80} is not a box in pixels"
    return ""


def _files_of(dataset: Dataset, sample: Sample) -> str:
    """Its own label files, or else the data set's."""
    files = [p for p in dataset.sources() if p.is_file() and p.suffix.lower() not in SUFFIXES]
    own = [path for path in files if path.stem == Path(sample.id).name]
    return first_few(own or files) or dataset.label
