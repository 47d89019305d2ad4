"""Turn photos and phrases into what a network takes. Training, evaluation and `ground` all do."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cite.boxes import Box
from cite.datasets import Phrase, Sample
from cite.model import Queries, Sizes
from cite.pipeline.photos import Photos
from cite.pipeline.phrase_store import PhraseStore
from cite.regions import Regions

SCORING_BATCH = 400  # phrases
MAX_PHOTOS = 32  # in a batch that holds all their regions; it bounds the memory
DETAILED_PHOTOS = 4  # the same, if they may have tiles and pixels


@dataclass
class FeatureSplit:
    """A split's samples, joined to their features."""

    photos: Photos
    regions: Callable[[int], Regions]  # by a photo's place in the split
    phrases: PhraseStore

    def __len__(self) -> int:
        return len(self.photos.samples)

    @property
    def phrase_count(self) -> int:
        return int(self.photos.samples.phrase_counts.sum())

    def samples(self, places: Sequence[int]) -> list[Sample]:
        return [self.photos.samples[place] for place in places]

    def queries(self, places: Sequence[int]) -> Queries:
        return build_queries(list(map(self.regions, places)), self.samples(places), self.phrases)

    def with_phrases(self) -> FeatureSplit:
        """Without the photos that nothing is asked of."""
        places = np.flatnonzero(self.photos.samples.phrase_counts)
        if len(places) == len(self):
            return self
        photos = replace(self.photos, unreadable=[s for s in self.photos.unreadable if s.phrases])
        photos.keep(places)
        return FeatureSplit(photos, lambda place: self.regions(int(places[place])), self.phrases)

    def feature_sizes(self) -> Sizes:
        queries = self.with_phrases().queries([0])
        parts = queries.photos[0].features, queries.phrases.embeddings, queries.phrases.keys
        return Sizes(*(values.shape[1] for values in parts))

    def scoring_batches(self, most_photos: int = MAX_PHOTOS) -> Iterator[list[int]]:
        count = batch_count(len(self), self.phrase_count, SCORING_BATCH, most_photos)
        parts = np.array_split(np.arange(len(self)), max(1, count))
        return (part.tolist() for part in parts if len(part))


def batch_count(photos: int, phrases: float, size: int, max_photos: float = math.inf) -> int:
    """How many batches of whole photos it takes for about `size` phrases each."""
    return min(photos, max(1, round(phrases / size), math.ceil(photos / max_photos)))


def asking(texts: Iterable[str], caption: str = "") -> Sample:
    """Phrases to ask of a photo that has no labels."""
    return Sample("", "", None, [Phrase(text, [], caption=caption) for text in texts])


def build_queries(photos: list[Regions], samples: Sequence[Sample], store: PhraseStore) -> Queries:
    phrases = [phrase for sample in samples for phrase in sample.phrases]
    rows: dict[str, int] = {}
    phrase_of = [rows.setdefault(store.source.canonical(p.text), len(rows)) for p in phrases]
    photo_of = torch.repeat_interleave(torch.tensor([len(sample.phrases) for sample in samples]))
    limits = torch.tensor([photo.size * 2 for photo in photos])[photo_of, None]

    def clipped(boxes: Sequence[Sequence[Box]]) -> Tensor:
        """Annotations may reach past the photo's edge, where no answer can."""
        return _padded(boxes).clamp_min(0).minimum(limits)

    ignored = [
        [box for text, box in sample.ignored if text == phrase.text]
        for sample in samples
        for phrase in sample.phrases
    ]
    return Queries(
        photos=photos,
        origins=[sample.origin for sample in samples],
        texts=list(rows),
        photo_of=photo_of,
        phrase_of=torch.tensor(phrase_of),
        mentions=[phrase.text for phrase in phrases],
        captions=[phrase.caption for phrase in phrases],
        targets=clipped([phrase.targets for phrase in phrases]),
        parts=clipped([phrase.boxes for phrase in phrases]),
        ignored=clipped(ignored),
        listed=[s.exhaustive and not phrase.merged for s in samples for phrase in s.phrases],
        **store.fields(list(rows)),
    )


def _padded(boxes: Sequence[Sequence[Box]]) -> Tensor:
    padded = np.zeros((len(boxes), max(1, *map(len, boxes)), 4), np.float32)
    for row, found in zip(padded, boxes, strict=True):
        if found:
            row[: len(found)] = found
    return torch.from_numpy(padded)
