"""What networks take and give."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from cite.phrases import Phrases
from cite.regions import Regions
from cite.words import foreign_phrases


class Sizes(NamedTuple):
    """The numbers of values that the features have."""

    region: int
    embedding: int  # of a phrase
    key: int = 0

    @property
    def phrase(self) -> int:
        """Of `Phrases.vectors`."""
        return self.key + self.embedding


@dataclass
class _Movable:
    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                moved[name] = value.to(device, non_blocking=device.type == "cuda")
            elif isinstance(value, Phrases):
                moved[name] = value.to(device)
            elif value and isinstance(value, Sequence) and isinstance(value[0], Regions | Tensor):
                moved[name] = [item.to(device) for item in value]
        return replace(self, **moved)

    def pin_memory(self) -> Self:
        """Called by the data loader, so that the copy to a GPU need not be waited for."""
        held = {name: v for name, v in vars(self).items() if isinstance(v, Tensor | Phrases)}
        pinned: dict[str, Any] = {name: value.pin_memory() for name, value in held.items()}
        return replace(self, **pinned)


@dataclass
class Queries(_Movable):
    """Q phrases, each asked of one of some photos. A photo's queries are consecutive."""

    photos: list[Regions]
    origins: list[str]  # (photos) each one's data set in a mixture, or ""
    phrases: Phrases  # the distinct ones
    texts: list[str]  # their canonical forms
    photo_of: Tensor  # (Q,) into `photos`
    phrase_of: Tensor  # (Q,) into `phrases`
    mentions: list[str]  # (Q) each phrase as it was written
    captions: list[str]  # (Q) its sentence, or ""
    # Padded with empty boxes, which overlap nothing. Only losses and metrics read these.
    targets: Tensor  # (Q, T, 4) pixels: the right answers
    parts: Tensor  # (Q, T', 4) pixels: the annotated boxes before merging
    ignored: Tensor  # (Q, I, 4) pixels: regions, such as crowds, that count neither way
    listed: list[bool] = field(default_factory=list)  # (Q): a class, with all its instances
    # For a network that reads words: the phrases' words and names, by `Token.prompt`.
    prompts: Phrases | None = None
    prompt_rows: dict[tuple[str, bool], int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.photo_of)

    def proposals(self) -> tuple[Tensor, Tensor]:
        """Each query's proposals (Q, R, 4), padded with empty boxes, and how many are real (Q,)."""
        boxes = pad_sequence([photo.boxes for photo in self.photos], batch_first=True)
        counts = self.photo_of.new_tensor([len(photo.boxes) for photo in self.photos])
        return boxes[self.photo_of], counts[self.photo_of]

    def frames(self) -> Tensor:
        """(Q, 1, 4): what turns each query's unit boxes into pixels."""
        sizes = self.targets.new_tensor([photo.size * 2 for photo in self.photos])
        return sizes[self.photo_of, None]

    def distinct(self) -> tuple[Tensor, Tensor, Tensor]:
        """The distinct (photo, phrase) pairs in photo order, and which of them each query is."""
        if len(self) == 1:  # in shapes that an export can know
            return self.photo_of, self.phrase_of, torch.zeros_like(self.photo_of)
        pairs, pair_of = (self.photo_of * len(self.texts) + self.phrase_of).unique(
            return_inverse=True
        )
        return pairs // len(self.texts), pairs % len(self.texts), pair_of

    def foreign_pairs(self) -> tuple[Tensor, Tensor]:
        """Each photo with the foreign phrases of the next photo from its data set."""
        asked: list[dict[str, int]] = [{} for _ in self.photos]
        captions: list[set[str]] = [set() for _ in self.photos]
        rows = zip(self.photo_of.tolist(), self.phrase_of.tolist(), self.captions, strict=True)
        for photo, phrase, caption in rows:
            asked[photo][self.texts[phrase]] = phrase
            captions[photo].add(caption)
        pairs = []
        for photo, origin in enumerate(self.origins):
            following = [*range(photo + 1, len(asked)), *range(photo + 1)]
            donor = asked[next(other for other in following if self.origins[other] == origin)]
            texts = foreign_phrases(donor.keys() - asked[photo], [*asked[photo], *captions[photo]])
            pairs += sorted((photo, donor[text]) for text in texts)
        photo_of, phrase_of = self.photo_of.new_tensor(pairs).view(-1, 2).T
        return photo_of, phrase_of

    def select(self, rows: Tensor) -> Queries:
        """Some of the queries, in ascending order, with only the photos that they ask of."""
        used, photo_of = self.photo_of[rows].unique(return_inverse=True)
        return replace(
            self,
            photos=[self.photos[place] for place in used.tolist()],
            origins=[self.origins[place] for place in used.tolist()],
            photo_of=photo_of,
            phrase_of=self.phrase_of[rows],
            mentions=[self.mentions[row] for row in rows.tolist()],
            captions=[self.captions[row] for row in rows.tolist()],
            targets=self.targets[rows],
            parts=self.parts[rows],
            ignored=self.ignored[rows],
            listed=[self.listed[row] for row in rows.tolist()] if self.listed else [],
        )


@dataclass
class Pairs(_Movable):
    """N labelled (region, phrase) pairs. Each region and phrase is held once."""

    regions: Tensor  # (R, D)
    unit_boxes: Tensor  # (R, 4)
    phrases: Phrases  # the distinct ones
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

    def of_phrases(self, chosen: Tensor) -> Pairs:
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


class Outputs(NamedTuple):
    """C candidates for each query."""

    boxes: Tensor  # (Q, C, 4) pixels
    # (Q, C): the log probability that each is right if the phrase is in the photo; -inf pads.
    logits: Tensor
    presence: Tensor  # (Q,): the logit of the phrase being in the photo
    caption_logits: Tensor | None = None  # as `logits`, from a network that has read a caption
    fit: Tensor | None = None  # (Q,): added to `logits`, for a best box that looks wrong
    # For a query that only names one object, what the network would detect; -inf for the others.
    objects: Instances | None = None

    def with_captions(self) -> Outputs:
        return self if self.caption_logits is None else self._replace(logits=self.caption_logits)

    @classmethod
    def independent(cls, boxes: Tensor, logits: Tensor) -> Outputs:
        """From a network that judges each box by itself. The best one stands for presence."""
        return cls(boxes, F.logsigmoid(logits), logits.amax(1))


class Instances(NamedTuple):
    """C candidates for each query, each judged by itself."""

    boxes: Tensor  # (Q, C, 4) pixels
    logits: Tensor  # (Q, C): of being one of the phrase's objects; -inf pads
    # For all queries or for each: whether the network also rewards a box around several objects.
    has_groups: bool | list[bool] = False

    @classmethod
    def ranked(cls, boxes: Tensor, logits: Tensor, presence: Tensor) -> Instances:
        """From a network that only ranks its boxes. The best one gets the logit of presence."""
        return cls(boxes, logits - logits.amax(1, keepdim=True) + presence[:, None], True)

    def best_stands_for_presence(self) -> Outputs:
        """So that each box's score is its own probability."""
        best = self.logits.amax(1)
        return Outputs(self.boxes, F.logsigmoid(self.logits) - F.logsigmoid(best)[:, None], best)


class PairLogits(NamedTuple):
    """One network's opinion of a batch of `Pairs`."""

    logits: Tensor
    concept_logits: Tensor | None
    pairs: Tensor | slice = slice(None)  # those that it was given


class Stages(NamedTuple):
    """Of a network that ranks a shortlist, for each query. Boxes are in [0, 1]."""

    regions: Tensor  # (Q, R, 4): all the detector's boxes
    region_logits: Tensor  # (Q, R)
    proposed: Tensor  # (Q, C, 4): the shortlist
    boxes: Tensor  # the same, corrected
    logits: Tensor  # (Q, C)
    caption_logits: Tensor | None


class RankerOutputs(NamedTuple):
    stages: Stages
    presence: Tensor  # (Q,)
    foreign_presence: Tensor  # of `Queries.foreign_pairs`
    concepts: Tensor  # (candidates, K, M)
    concept_logits: Tensor | None
