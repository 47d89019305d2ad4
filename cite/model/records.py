"""What networks take and give."""

from dataclasses import dataclass, fields, replace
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
            elif value and isinstance(value[0], Regions):
                moved[field.name] = [regions.to(device) for regions in value]
        return replace(self, **moved)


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

    def __len__(self) -> int:
        return len(self.phrase_of)


class Answers(NamedTuple):
    boxes: Tensor  # (Q, C, 4) pixels
    logits: Tensor  # (Q, C); -inf where a photo has fewer than C candidates

    def best(self, count: int = 1) -> "Answers":
        """The best candidates first. Of equals, the earlier proposal wins."""
        order = self.logits.argsort(dim=1, descending=True, stable=True)[:, :count]
        return Answers(self.boxes.take_along_dim(order[..., None], 1), self.logits.gather(1, order))
