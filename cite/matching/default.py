"""Our default score. Its weights were chosen on Flickr30K's train and val photos."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch

from cite.grounding.results import Hit
from cite.matching.methods import Evidence, Match, Method, Part, cosine, missing_parts
from cite.matching.parts import Parts
from cite.matching.tagger import PREPOSITIONS
from cite.matching.views import MIRRORED, WHOLE, View, cropped

SUBJECTS = (
    *("a man", "a woman", "a boy", "a girl", "a child", "a baby", "people"),
    *("a dog", "a cat", "a horse", "a cow", "a bird", "an animal"),
)
# All in the unit of a cosine.
DESCRIPTIONS_WEIGHT, SUBJECTS_WEIGHT, SOFTNESS = 0.45, 0.25, 0.017
MISSING_WEIGHT = 0.015
CROP_SHARE = 0.15
SHORT_CAPTION = 2  # entities; a longer caption is about more than its subject


class Calibrated(Method):
    """The encoder's opinion of several views, less the photo's ease and its missing entities.

    A photo's ease is how well stock descriptions fit it. A plain photo of a dog scores high with
    any caption about a dog, and so beats the busier photo that the caption really describes.
    """

    grounds = True

    @cached_property
    def descriptions(self) -> list[str]:
        return Path(__file__).with_name("descriptions.txt").read_text("utf-8").splitlines()

    def fixed_texts(self) -> list[str]:
        return [*self.descriptions, *SUBJECTS]

    def texts(self, parts: Parts) -> list[str]:
        """The subject and what it does, without the object, which its crop may not show."""
        if not 0 < len(parts.entities) <= SHORT_CAPTION:
            return []
        starts = (relation.text.split()[0] for relation in parts.relations if relation.subject == 0)
        verbs = [word for word in starts if word not in PREPOSITIONS]
        return [" ".join([parts.entities[0].phrase, *verbs[:1]])]

    def views(self, parts: Parts, found: Sequence[Hit]) -> list[View]:
        return [MIRRORED, cropped(found[0].box)] if self.texts(parts) else [MIRRORED]

    def score(self, evidence: Evidence) -> Match:
        alone = evidence.cosine(WHOLE, evidence.caption)
        score = (alone + evidence.cosine(MIRRORED, evidence.caption)) / 2
        if action := self.texts(evidence.parts):
            crop = cropped(evidence.found[0].box)
            close_up = fmean(evidence.cosine(crop, text) for text in (*action, evidence.caption))
            score += CROP_SHARE * (close_up - score)
        if self not in evidence.of_photo:
            evidence.of_photo[self] = self._ease(evidence)
        score -= evidence.of_photo[self]

        entities = tuple(
            Part(entity.phrase, found.box if found.present else None, found.presence)
            for entity, found in zip(evidence.parts.entities, evidence.found, strict=True)
        )
        score -= MISSING_WEIGHT * sum(1 - found.presence for found in evidence.found)
        return Match(score, alone, entities, notes=missing_parts(evidence))

    def _ease(self, evidence: Evidence) -> float:
        def soft_best(texts: Sequence[str]) -> float:
            stock = torch.stack([evidence.texts[text] for text in texts])
            return SOFTNESS * float((cosine(evidence.views[WHOLE], stock) / SOFTNESS).logsumexp(0))

        described, named = soft_best(self.descriptions), soft_best(SUBJECTS)
        return DESCRIPTIONS_WEIGHT * described + SUBJECTS_WEIGHT * named
