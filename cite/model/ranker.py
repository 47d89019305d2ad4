"""The head of models up to 0.4, which takes a phrase whole. Their runs can still be continued."""

from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from cite.model.assignments import Assigner, Assignment
from cite.model.base import NETWORKS, Criterion, Network
from cite.model.criteria import RankerCriterion
from cite.model.records import Instances, Outputs, Queries, RankerOutputs, Sizes
from cite.model.reranker import Ranking, Reranker, RerankerNetwork
from cite.model.shortlist import USUAL_LOGIT, dot_with_regions, pick
from cite.model.zero_shot import detector_logits


@NETWORKS.register("ranker")
class Ranker(Reranker):
    distinct: float = Field(default=0.0, ge=0)  # the weight of the term that keeps concepts apart

    def build(self, sizes: Sizes, assignment: Assignment) -> Network:
        return RankerNetwork(self, sizes, assignment, sizes.phrase)

    def criterion(self, assigner: Assigner) -> Criterion:
        return RankerCriterion(assigner, self.l1, self.spread, self.distinct, self.regression)


class Embedded(NamedTuple):
    features: Tensor  # (photos, R, D): the detector's, at unit scale
    scales: Tensor  # (photos, R): what they were divided by
    regions: Tensor  # (photos, R, H)
    boxes: Tensor  # (photos, R, 4) in [0, 1]
    phrases: Tensor  # (distinct phrases, H)


class Detections(NamedTuple):
    """For some (photo, phrase) pairs, all the photo's boxes."""

    detected: Tensor  # (pairs, R): the detector's logits
    logits: Tensor  # (pairs, R): with the head's first correction
    presence: Tensor  # (pairs,)


class RankerNetwork(RerankerNetwork):
    """Untrained, it answers as its detector does."""

    def embed(self, queries: Queries) -> Embedded:
        boxes = torch.stack([photo.unit_boxes for photo in queries.photos])
        return Embedded(
            *self.embed_regions(queries, boxes), boxes, self.embed_text(queries.phrases)
        )

    def detect(
        self, queries: Queries, embedded: Embedded, photo_of: Tensor, phrase_of: Tensor
    ) -> Detections:
        detected = detector_logits(queries.phrases, embedded.features, photo_of, phrase_of)
        detected = detected * embedded.scales[photo_of]
        phrases = embedded.phrases[phrase_of]
        tuned_keys = self.retune(phrases) * phrases.shape[1] ** -0.5
        logits = detected + dot_with_regions(tuned_keys, embedded.regions, photo_of)

        peak, best = logits.max(1)
        seen = pick(embedded.regions, photo_of, best[:, None])[:, 0]
        strengths = torch.stack(
            [detected.amax(1), detected.logsumexp(1), detected.mean(1), peak.detach()], dim=1
        )
        evidence = torch.cat([phrases, seen * phrases, strengths - USUAL_LOGIT], dim=1)
        return Detections(detected, logits, strengths[:, 0] + self.presence(evidence)[:, 0])

    def rank(
        self, queries: Queries, embedded: Embedded, photo_of: Tensor, phrase_of: Tensor
    ) -> tuple[Detections, Ranking, Tensor | None]:
        """The last is the concept logits."""
        found = self.detect(queries, embedded, photo_of, phrase_of)
        shortlist, _ = self.shortlist(
            embedded.boxes, embedded.regions, photo_of, found.logits, found.detected
        )
        tokens = self.candidates(shortlist, self.condition(embedded.phrases)[phrase_of])
        weights, concept_logits = self.assigner(queries.phrases.vectors(), queries.texts)
        return found, self.judge(shortlist, tokens, weights[phrase_of]), concept_logits

    def forward(self, queries: Queries) -> Outputs:
        photo_of, phrase_of, pair_of = queries.distinct()
        embedded = self.embed(queries)
        found, ranking, _ = self.rank(queries, embedded, photo_of, phrase_of)
        phrases = embedded.phrases[queries.phrase_of]
        return self.outputs(queries, phrases, ranking, found.presence, pair_of)

    def instances(self, queries: Queries) -> Instances:
        """From the first correction: the second ranks boxes around a phrase's objects together."""
        found = self.detect(queries, self.embed(queries), queries.photo_of, queries.phrase_of)
        return Instances.ranked(queries.proposals()[0], found.logits, found.presence)

    def forward_training(self, batch: Queries) -> RankerOutputs:
        photo_of, phrase_of, pair_of = batch.distinct()
        embedded = self.embed(batch)
        found, ranking, concept_logits = self.rank(batch, embedded, photo_of, phrase_of)
        phrases = embedded.phrases[batch.phrase_of]
        return RankerOutputs(
            stages=self.stages(batch, embedded.boxes, found.logits, phrases, ranking, pair_of),
            presence=found.presence[pair_of],
            foreign_presence=self.detect(batch, embedded, *batch.foreign_pairs()).presence,
            concepts=ranking.concepts,
            concept_logits=concept_logits,
        )
