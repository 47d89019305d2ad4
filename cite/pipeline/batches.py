"""Turn photos and phrases into what a network takes. Training, evaluation and `ground` all do."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cite.boxes import Box
from cite.datasets import Phrase, Sample
from cite.model import Queries
from cite.pipeline.photos import Photos
from cite.pipeline.phrase_store import PhraseSource
from cite.regions import Regions

SCORING_BATCH = 400  # phrases
MAX_PHOTOS = 32  # in a batch that holds all their regions; it bounds the memory


@dataclass
class FeatureSplit:
    """A split's samples, joined to their features."""

    photos: Photos
    regions: Callable[[int], Regions]  # by a photo's place in the split
    phrases: PhraseSource

    def __len__(self) -> int:
        return len(self.photos.samples)

    @property
    def phrase_count(self) -> int:
        return int(self.photos.samples.phrase_counts.sum())

    def samples(self, places: Sequence[int]) -> list[Sample]:
        return [self.photos.samples[place] for place in places]

    def queries(self, places: Sequence[int]) -> Queries:
        asked = [sample.phrases for sample in self.samples(places)]
        return build_queries([self.regions(place) for place in places], asked, self.phrases)

    def feature_sizes(self) -> tuple[int, int]:
        """The number of values for a region and for a phrase."""
        queries = self.queries([0])
        return queries.photos[0].features.shape[1], queries.phrases.shape[1]

    def batch_count(self, phrases: int, max_photos: float = math.inf) -> int:
        """How many batches of whole photos it takes for about so many phrases each."""
        wanted = max(1, round(self.phrase_count / phrases), math.ceil(len(self) / max_photos))
        return min(len(self), wanted)

    def scoring_batches(self) -> Iterator[list[int]]:
        count = self.batch_count(SCORING_BATCH, MAX_PHOTOS)
        return (part.tolist() for part in np.array_split(np.arange(len(self)), count))


def build_queries(
    photos: list[Regions], asked: Sequence[Sequence[Phrase]], source: PhraseSource
) -> Queries:
    phrases = [phrase for of_photo in asked for phrase in of_photo]
    rows: dict[str, int] = {}
    phrase_of = [rows.setdefault(source.canonical(phrase.text), len(rows)) for phrase in phrases]
    photo_of = torch.repeat_interleave(torch.tensor([len(of_photo) for of_photo in asked]))
    # Annotations may reach past the photo's edge, where no answer can. HDF5 files give no size.
    sizes = torch.tensor([[side or torch.inf for side in photo.size] * 2 for photo in photos])
    limits = sizes[photo_of, None]
    return Queries(
        photos=photos,
        phrases=source.features(list(rows)),
        texts=list(rows),
        photo_of=photo_of,
        phrase_of=torch.tensor(phrase_of),
        mentions=[phrase.text for phrase in phrases],
        captions=[phrase.caption for phrase in phrases],
        targets=_padded([phrase.targets for phrase in phrases]).clamp_min(0).minimum(limits),
        parts=_padded([phrase.boxes for phrase in phrases]).clamp_min(0).minimum(limits),
    )


def _padded(boxes: Sequence[Sequence[Box]]) -> Tensor:
    padded = np.zeros((len(boxes), max(1, *map(len, boxes)), 4), np.float32)
    for row, found in zip(padded, boxes, strict=True):
        if found:
            row[: len(found)] = found
    return torch.from_numpy(padded)
