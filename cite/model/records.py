"""What networks take and give."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import compress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cite.regions import Regions


@dataclass
class _Movable:
    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Tensor):
                moved[field.name] = value.to(device, non_blocking=True)
            elif value and isinstance(value[0], Regions | Tensor):
                moved[field.name] = [item.to(device) for item in value]
        return replace(self, **moved)

    def pin_memory(self) -> Self:
        """Called by the data loader, so that the copy to a GPU need not be waited for."""
        tensors = {name: v for name, v in vars(self).items() if isinstance(v, Tensor)}
        pinned: dict[str, Any] = {name: value.pin_memory() for name, value in tensors.items()}
        return replace(self, **pinned)


@dataclass
class Queries(_Movable):
    """Q phrases, each asked of one of some photos. A photo's queries are consecutive."""

    photos: list[Regions]
    phrases: Tensor  # (distinct phrases, P)
    texts: list[str]  # their canonical forms
    photo_of: Tensor  # (Q,) into `photos`
    phrase_of: Tensor  # (Q,) into `phrases`
    mentions: list[str]  # (Q) each phrase as it was written
    captions: list[str]  # (Q) its sentence, or ""
    # Padded with empty boxes, which overlap nothing. Only losses and metrics read these.
    targets: Tensor  # (Q, T, 4) pixels: the right answers
    parts: Tensor  # (Q, T', 4) pixels: the annotated boxes before merging

    def __len__(self) -> int:
        return len(self.photo_of)

    def proposals(self) -> tuple[Tensor, Tensor]:
        """Each query's proposals (Q, R, 4), padded with empty boxes, and how many are real (Q,)."""
        boxes = pad_sequence([photo.boxes for photo in self.photos], batch_first=True)
        counts = self.photo_of.new_tensor([len(photo.boxes) for photo in self.photos])
        return boxes[self.photo_of], counts[self.photo_of]

    def distinct(self) -> tuple[Tensor, Tensor, Tensor]:
        """The distinct (photo, phrase) pairs in photo order, and which of them each query is."""
        pairs, pair_of = (self.photo_of * len(self.texts) + self.phrase_of).unique(
            return_inverse=True
        )
        return pairs // len(self.texts), pairs % len(self.texts), pair_of

    def select(self, rows: Tensor) -> "Queries":
        """Some of the queries, in ascending order, with only the photos that they ask of."""
        used, photo_of = self.photo_of[rows].unique(return_inverse=True)
        return replace(
            self,
            photos=[self.photos[place] for place in used.tolist()],
            photo_of=photo_of,
            phrase_of=self.phrase_of[rows],
            mentions=[self.mentions[row] for row in rows.tolist()],
            captions=[self.captions[row] for row in rows.tolist()],
            targets=self.targets[rows],
            parts=self.parts[rows],
        )


@dataclass
class Pairs(_Movable):
    """N labelled (region, phrase) pairs. Each region and phrase is held once."""

    regions: Tensor  # (R, D)
    unit_boxes: Tensor  # (R, 4)
    phrases: Tensor  # (distinct phrases, P)
    texts: list[str]
    phrase_of: Tensor  # (Q,) each query's phrase
    pair_region: Tensor  # (N,)
    pair_phrase: Tensor  # (N,)
    labels: Tensor  # (N,) +1 or -1
    # Only while the backbone is fine-tuned: each photo's pixels, and its number of regions.
    pixels: Sequence[Tensor] = ()
    counts: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.phrase_of)

    def of_phrases(self, chosen: Tensor) -> "Pairs":
        """The pairs of the distinct phrases that a mask picks, and nothing of the others."""
        kept, renumbered = chosen[self.pair_phrase], chosen.cumsum(0) - 1
        used, pair_region = self.pair_region[kept].unique(return_inverse=True)
        return Pairs(
            regions=self.regions[used],
            unit_boxes=self.unit_boxes[used],
            phrases=self.phrases[chosen],
            texts=list(compress(self.texts, chosen.tolist())),
            phrase_of=renumbered[self.phrase_of[chosen[self.phrase_of]]],
            pair_region=pair_region,
            pair_phrase=renumbered[self.pair_phrase[kept]],
            labels=self.labels[kept],
        )


class Answers(NamedTuple):
    boxes: Tensor  # (Q, C, 4) pixels
    logits: Tensor  # (Q, C); -inf where a photo has fewer than C candidates

    def best(self, count: int = 1) -> "Answers":
        """The best candidates first. Of equals, the earlier proposal wins."""
        order = self.logits.argsort(dim=1, descending=True, stable=True)[:, :count]
        return Answers(self.boxes.take_along_dim(order[..., None], 1), self.logits.gather(1, order))
