"""The sample of a photo whose labels list all its objects."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cite.boxes import Box, Size
from cite.datasets.base import Dataset, Phrase, Sample
from cite.datasets.files import to_number
from cite.errors import PhotoError
from cite.images import photo_size


class Instance(NamedTuple):
    name: str  # of its class
    box: Box
    ignored: bool = False  # it counts neither way


def sample_of(
    dataset: Dataset, file: str, size: Size | None, instances: Iterable[Instance]
) -> Sample:
    listed = list(instances)
    distinct = dict.fromkeys(listed)
    dataset.note("repeated boxes, counted once", len(listed) - len(distinct))
    boxes, ignored = defaultdict(list), []
    for instance in distinct:
        if instance.ignored:
            ignored.append((instance.name, instance.box))
        else:
            boxes[instance.name].append(instance.box)
    phrases = [Phrase(name, found, merged=False) for name, found in boxes.items()]
    return Sample(without_suffix(file), file, size, phrases, True, ignored)


def without_suffix(file: str) -> str:
    stem, dot, suffix = file.rpartition(".")
    return stem if stem and dot and "/" not in suffix else file


def stated_size(record: Mapping[str, Any]) -> Size | None:
    """Some tools write 0, or nothing, for a size that they did not look up."""
    width, height = (int(to_number(str(record.get(side) or 0))) for side in ("width", "height"))
    return (width, height) if min(width, height) > 0 else None


def size_if_readable(photo: Path) -> Size | None:
    """A missing or broken photo is reported later, where the user can choose to skip it."""
    try:
        return photo_size(photo)
    except PhotoError:
        return None
