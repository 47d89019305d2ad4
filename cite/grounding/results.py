"""What `ground` and `detect` give: hits, which draw themselves and convert to arrays."""

import io
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cite.boxes import Box
from cite.drawing import PALETTE, Mark, draw_photo, save_picture
from cite.errors import import_extra
from cite.images import PhotoLike
from cite.model import Answers

NOTEBOOK_SIDE = 800


@dataclass(frozen=True)
class Hit:
    phrase: str
    box: Box  # [x0, y0, x1, y1] in pixels of the upright photo
    score: float  # the probability that this box is a right answer
    presence: float  # the probability that the phrase is in the photo at all
    present: bool  # whether `presence` reaches the model's threshold


def hits_of(phrases: Sequence[str], answers: Answers) -> list[list[Hit]]:
    """Each query's hits, best first."""
    rows = zip(phrases, *(values.tolist() for values in answers), strict=True)
    return [
        [
            Hit(phrase, tuple(box), score, presence, present)
            for box, score, is_found in zip(boxes, scores, found, strict=True)
            if is_found
        ]
        for phrase, boxes, scores, found, presence, present in rows
    ]


class Hits(list[Hit]):
    """One photo's hits: a list, which a notebook shows as a picture.

    It refers to the photo as it was given, and reads that again to draw.
    """

    def __init__(self, hits: Iterable[Hit], photo: PhotoLike, asked: Sequence[str] = ()) -> None:
        super().__init__(hits)
        self.photo = photo
        self.asked = asked  # the phrases of `detect`, also those with no hit

    @property
    def counts(self) -> dict[str, int]:
        """The number of hits of each phrase."""
        return dict.fromkeys(self.asked, 0) | Counter(self.phrases)

    @property
    def phrases(self) -> list[str]:
        return [hit.phrase for hit in self]

    @property
    def boxes(self) -> np.ndarray:
        """(N, 4) float32."""
        return np.array([hit.box for hit in self], np.float32).reshape(-1, 4)

    @property
    def scores(self) -> np.ndarray:
        return np.array([hit.score for hit in self], np.float32)

    @property
    def presence(self) -> np.ndarray:
        return np.array([hit.presence for hit in self], np.float32)

    @property
    def present(self) -> np.ndarray:
        return np.array([hit.present for hit in self], bool)

    @property
    def class_ids(self) -> np.ndarray:
        """Each hit's phrase, numbered in the order in which they were asked."""
        numbers = {phrase: number for number, phrase in enumerate(self.counts)}
        return np.array([numbers[hit.phrase] for hit in self], int)

    def to_supervision(self) -> Any:
        """As `supervision.Detections`, with `class_name`, `presence` and `present` in its data.

        Example:
            found = hits.to_supervision()[hits.present]
        """
        supervision = import_extra("supervision", "to_supervision", "supervision")
        names = np.array(self.phrases, str)
        data = {"class_name": names, "presence": self.presence, "present": self.present}
        return supervision.Detections(
            self.boxes, confidence=self.scores, class_id=self.class_ids, data=data
        )

    def draw(self, side: int | None = None) -> Image.Image:
        """The photo with its labelled boxes, its longer side at most `side` (2,048) pixels."""
        marks = [
            Mark(
                hit.box,
                hit.phrase,
                PALETTE[number % len(PALETTE)],
                f"{hit.score:.2f}" + " (absent?)" * (not hit.present),
                dashed=not hit.present,
            )
            for hit, number in zip(self, self.class_ids, strict=True)
        ]
        return draw_photo(self.photo, marks, side)

    def save(self, path: str | PathLike[str]) -> None:
        """Write `draw`'s picture. A file that CITE did not draw is never replaced."""
        save_picture(self.draw(), Path(path))

    def _repr_png_(self) -> bytes:
        self.draw(NOTEBOOK_SIDE).save(picture := io.BytesIO(), "PNG")
        return picture.getvalue()
