"""What a way of scoring a photo against a caption is given, and what it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from cite.boxes import Box
from cite.grounding.results import Hit
from cite.matching.parts import Parts
from cite.matching.views import WHOLE, View


@dataclass(frozen=True)
class Part:
    text: str
    box: Box | None  # None where the detector found nothing
    weight: float  # in the fusion; for the default, the detector's confidence


@dataclass(frozen=True)
class Match:
    score: float  # higher is better; scores of different methods do not compare
    global_score: float  # the encoder's own cosine
    entities: tuple[Part, ...] = ()
    relations: tuple[Part, ...] = ()
    triplets: tuple[tuple[str, float], ...] = ()  # with their scores, in Algorithm 1
    notes: tuple[str, ...] = ()  # what was not found


class Evidence(NamedTuple):
    caption: str
    parts: Parts
    found: Sequence[Hit]  # an entity
    texts: Mapping[str, Tensor]
    views: Mapping[View, Tensor]
    of_photo: dict[Method, float]  # where a method may keep what holds for all of its captions

    def cosine(self, view: View, text: str) -> float:
        return float(cosine(self.views[view], self.texts[text]))


def cosine(photos: Tensor, texts: Tensor) -> Tensor:
    """(..., embeddings a photo, D) with (D,) -> (...), or with (N, D) -> (..., N)."""
    directions = F.normalize(photos, dim=-1), F.normalize(texts, dim=-1).t()
    return (directions[0] @ directions[1]).amax(-texts.ndim)


class Method:
    """The encoder alone. Other methods ask for more texts and views, and score with those."""

    grounds = False

    def fixed_texts(self) -> list[str]:
        """Those that are the same for every caption."""
        return []

    def texts(self, parts: Parts) -> list[str]:
        return []

    def views(self, parts: Parts, found: Sequence[Hit]) -> list[View]:
        return []

    def score(self, evidence: Evidence) -> Match:
        score = evidence.cosine(WHOLE, evidence.caption)
        return Match(score, score)


def missing_parts(evidence: Evidence) -> tuple[str, ...]:
    if not evidence.parts.entities:
        return ("The caption names no entity, so only the whole photo is compared with it.",)
    pairs = zip(evidence.parts.entities, evidence.found, strict=True)
    return tuple(
        f"{entity.phrase!r} was not found." for entity, found in pairs if not found.present
    )
