"""Boxes in pixels, or in fractions of the photo's sides."""

from collections.abc import Iterable

from cite.boxes import Box, Size
from cite.datasets.base import Sample
from cite.errors import CiteError

FRACTION_LIMIT = 2  # a box in fractions may reach past its photo, but not so far


def check_units(boxes: Iterable[tuple[str, Box]], units: str) -> None:
    """Refuse boxes that are plainly in the other units. Each comes with its place in the file."""
    first: dict[str, str] = {}
    counts = {"pixels": 0, "fractions": 0}
    for place, box in boxes:
        if box[2] > box[0] and box[3] > box[1]:
            seen = "fractions" if max(box) < FRACTION_LIMIT else "pixels"
            first.setdefault(seen, place)
            counts[seen] += 1
    other = "fractions" if units == "pixels" else "pixels"
    if counts[other] and not counts[units]:
        raise CiteError(
            f"{first[other]}: the boxes seem to be in {other}. If so, set dataset.units={other}."
        )
    # A few specks in a photo's corner are possible among pixels.
    if counts["pixels"] and (units == "fractions" or counts["fractions"] >= counts["pixels"]):
        raise CiteError(
            f"{first['pixels']}: this box is in pixels, but {counts['fractions']:,} others seem to "
            "be in fractions. Give all in pixels, or all in fractions with dataset.units=fractions."
        )


def in_pixels(sample: Sample, size: Size | None) -> Sample:
    """A sample whose boxes are fractions. Without a size, its photo will be reported as missing."""
    width, height = size or (1, 1)

    def scaled(box: Box) -> Box:
        return box[0] * width, box[1] * height, box[2] * width, box[3] * height

    return sample._replace(
        phrases=[
            phrase._replace(boxes=list(map(scaled, phrase.boxes))) for phrase in sample.phrases
        ],
        ignored=[(text, scaled(box)) for text, box in sample.ignored],
    )
