"""What must hold for a sample, whichever reader gave it."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from cite.boxes import Box
from cite.datasets.base import Dataset, Sample
from cite.datasets.units import FRACTION_LIMIT
from cite.errors import CiteError, first_few
from cite.images import SUFFIXES

LARGEST_SIDE = 500_000  # pixels; also the limit of a box's coordinates
NO_TEXT = re.compile("[\ud800-\udfff]")  # half a character, which no tokenizer takes
IN_FRACTIONS = "its boxes, like all the others, seem to be in fractions. Give them in pixels"
LISTED = 10


def checked_samples(dataset: Dataset) -> Iterator[tuple[str, Sample]]:
    """As `read`. It reports all the faulty photos together, at the end."""
    faults: list[tuple[Sample, str]] = []
    tiny: dict[str, Sample | None] = {}  # by data set: a photo, while no box has been in pixels
    for split, sample in dataset.read():
        boxes = [box for phrase in sample.phrases for box in phrase.boxes]
        boxes += [box for _, box in sample.ignored]
        if fault := _fault_of(sample, boxes):
            faults.append((sample, fault))
        elif boxes:
            is_tiny = max(map(max, boxes)) < FRACTION_LIMIT
            tiny[sample.origin] = tiny.get(sample.origin, sample) if is_tiny else None
        yield split, sample
    # Without its photo, a reader cannot scale fractions. That is reported as a missing photo.
    faults += [(s, IN_FRACTIONS) for s in tiny.values() if s and dataset.photo_path(s).is_file()]
    lines = [
        f"{_files_of(dataset.owner(sample), sample)}, photo {sample.id!r:.80}: {fault}."
        for sample, fault in faults[:LISTED]
    ]
    if len(faults) > LISTED:
        lines.append(f"{len(faults) - LISTED:,} more photos have faults.")
    if lines:
        raise CiteError("\n".join(lines))


def _fault_of(sample: Sample, boxes: list[Box]) -> str:
    if sample.size and not 0 < min(sample.size) <= max(sample.size) <= LARGEST_SIDE:
        return f"its size cannot be {sample.size!s:.80}"
    texts = (text for p in sample.phrases for text in (p.text, p.caption, *p.categories))
    for text in chain(texts, (text for text, _ in sample.ignored)):
        if not isinstance(text, str) or NO_TEXT.search(text):
            return f"{text!r:.80} is not text"
    for box in boxes:
        if not all(abs(value) <= LARGEST_SIDE for value in box):
            return f"{list(box)!s:.80} is not a box in pixels"
    return ""


def _files_of(dataset: Dataset, sample: Sample) -> str:
    """Its own label files, or else the data set's."""
    files = [p for p in dataset.sources() if p.is_file() and p.suffix.lower() not in SUFFIXES]
    own = [path for path in files if path.stem == Path(sample.id).name]
    return first_few(own or files) or dataset.label
