"""Grounding CLIP as published: sub-images' embeddings are added to the photo's."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor

from cite.boxes import enclose
from cite.grounding.results import Hit
from cite.matching.methods import Evidence, Match, Method, Part, cosine, missing_parts
from cite.matching.parts import Parts
from cite.matching.views import WHOLE, View, masked


@dataclass(frozen=True)
class Fusion(Method):
    # A relation's sub-image: both masks (section 4.2), or the rectangle around them (section 3).
    relation: Literal["union", "enclosing"] = "union"
    # ComCLIP's paper takes a softmax of the cosines, and its code divides them by their sum.
    weighting: Literal["cosine", "softmax", "sum"] = "cosine"
    per_triplet: bool = False  # Algorithm 1, in place of equations 2 to 5

    grounds = True

    def texts(self, parts: Parts) -> list[str]:
        if self.per_triplet:
            return [parts.triplet(relation) for relation in parts.relations]
        return [entity.phrase for entity in parts.entities] + [r.text for r in parts.relations]

    def views(self, parts: Parts, found: Sequence[Hit]) -> list[View]:
        """An entity's and then a relation's. The whole photo stands in for what was not found."""
        relations = () if self.per_triplet else parts.relations
        groups = [[one] for one in found] + [[found[at] for at in r.members] for r in relations]
        views = []
        for group in groups:
            boxes = [one.box for one in group]
            if not all(one.present for one in group):
                views.append(WHOLE)
            else:
                views.append(masked([enclose(boxes)] if self.relation == "enclosing" else boxes))
        return views

    def score(self, evidence: Evidence) -> Match:
        alone = evidence.cosine(WHOLE, evidence.caption)
        parts, notes = evidence.parts, missing_parts(evidence)
        views, texts = self.views(parts, evidence.found), self.texts(parts)
        if not views:
            return Match(alone, alone, notes=notes)

        def fuse(asked: Sequence[str], target: str) -> tuple[float, Tensor]:
            pairs = zip(views, asked, strict=True)
            weights = self._weigh(torch.tensor([evidence.cosine(*pair) for pair in pairs]))
            embeddings = torch.stack([evidence.views[view] for view in views])
            fused = evidence.views[WHOLE] + (weights[:, None, None] * embeddings).sum(0)
            return float(cosine(fused, evidence.texts[target])), weights

        triplets: tuple[tuple[str, float], ...] = ()
        if self.per_triplet:
            targets = texts or [evidence.caption]
            scores, each = zip(*(fuse([text] * len(views), text) for text in targets), strict=True)
            score, weights = fmean(scores), torch.stack(each).mean(0)
            triplets = tuple(zip(targets, scores, strict=True))
        else:
            score, weights = fuse(texts, evidence.caption)

        names = [
            *(entity.phrase for entity in parts.entities),
            *map(parts.triplet, parts.relations),
        ]
        shown = tuple(
            Part(name, enclose(view.boxes) if view.boxes else None, weight)
            for name, view, weight in zip(names, views, weights.tolist(), strict=False)
        )
        count = len(parts.entities)
        return Match(score, alone, shown[:count], shown[count:], triplets, notes)

    def _weigh(self, cosines: Tensor) -> Tensor:
        if self.weighting == "softmax":
            return cosines.softmax(0)
        return cosines / cosines.sum() if self.weighting == "sum" and cosines.sum() else cosines
