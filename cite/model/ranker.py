"""A conditional head that re-ranks and corrects a frozen detector's shortlist."""

from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from cite.abilities import Can
from cite.model.assignments import Assigner, Assignment
from cite.model.base import NETWORKS, Architecture, Criterion, Network, decayed
from cite.model.captions import JointScorer, find_mentions
from cite.model.criteria import RankerCriterion
from cite.model.layers import Block, BoxAttention, ConceptEmbeddings, fuse, mlp, silent
from cite.model.records import Instances, Outputs, Queries, RankerOutputs, Sizes
from cite.model.shortlist import (
    CUES,
    GEOMETRY,
    USUAL_LOGIT,
    build_shortlist,
    dot_with_regions,
    geometry,
    sides,
)
from cite.model.zero_shot import NEEDS_DETECTOR, detector_logits

JOINT_CANDIDATES = 10
SCORE_GAIN = 3  # lets a classifier that starts at zero reach the detector's scale in few steps
LARGEST_MOVE = 0.49  # of an edge, in the box's own width or height


@NETWORKS.register("ranker")
class Ranker(Architecture):
    M: int = Field(default=24, ge=1, le=512, strict=True)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    shortlist: int = Field(default=20, ge=2, le=256)  # boxes for each phrase
    unions: int = Field(default=9, ge=0)  # running unions of the best boxes, for plural phrases
    layers: int = Field(default=2, ge=0, le=12)  # of attention among the candidates
    regression: bool = True  # correct the boxes, from the concept embeddings
    joint: bool = True  # predict a caption's phrases together
    distinct: float = Field(default=0.0, ge=0)  # the weight of the term that keeps concepts apart
    # Of the ranking loss: 0 rewards any hit, and 1 shares the reward among all hits.
    spread: float = Field(default=0.5, ge=0, le=1)
    voting: bool = True  # average and rescore overlapping candidates

    starts_well: ClassVar[bool] = True

    def build(self, sizes: Sizes, assignment: Assignment) -> Network:
        return RankerNetwork(self, sizes, assignment)

    def criterion(self, assigner: Assigner) -> Criterion:
        return RankerCriterion(assigner, self.l1, self.spread, self.distinct, self.regression)

    def needs(self) -> dict[Can, str]:
        return {Can.SCORE_REGIONS: NEEDS_DETECTOR.format(self.name)}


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


class Ranking(NamedTuple):
    """For some (photo, phrase) pairs, the shortlist."""

    proposed: Tensor  # (pairs, C, 4) in [0, 1]
    boxes: Tensor  # the same, corrected
    logits: Tensor  # (pairs, C)
    tokens: Tensor  # (pairs, C, H)
    concepts: Tensor  # (pairs * C, K, M)
    concept_logits: Tensor | None


class RankerNetwork(Network):
    """Every correction starts at zero, so the untrained head answers as its detector does."""

    def __init__(self, settings: Ranker, sizes: Sizes, assignment: Assignment) -> None:
        super().__init__()
        self.settings = settings
        hidden = 4 * settings.M
        self.dropout = nn.Dropout(settings.dropout)
        self.region_branch = nn.Sequential(Block(sizes.region, hidden), nn.Linear(hidden, hidden))
        self.placement = nn.Linear(GEOMETRY, hidden)
        self.phrase_branch = nn.Sequential(
            Block(sizes.embedding, 2 * hidden),
            self.dropout,
            nn.Linear(2 * hidden, hidden),
        )
        self.retune = silent(hidden, hidden)
        self.presence = nn.Sequential(
            nn.Linear(2 * hidden + 4, hidden), nn.ReLU(), silent(hidden, 1)
        )

        self.condition = nn.Linear(hidden, 3 * hidden)
        self.cues = mlp(CUES, hidden, hidden)
        self.attention = nn.ModuleList(BoxAttention(hidden) for _ in range(settings.layers))
        self.concepts = ConceptEmbeddings(hidden, settings.K, settings.M)
        self.classifier = silent(settings.M, 1)
        self.regressor = silent(settings.M, 4) if settings.regression else None
        self.joint = JointScorer(hidden) if settings.joint else None
        self.assigner = assignment.build(settings.K, sizes.phrase, hidden)

    @property
    def reads_captions(self) -> bool:
        return self.joint is not None

    def embed(self, queries: Queries) -> Embedded:
        boxes = torch.stack([photo.unit_boxes for photo in queries.photos])
        size = queries.photos[0].features.shape[1]
        # In place: this is by far the largest array of a step.
        features = boxes.new_empty(*boxes.shape[:2], size)
        for rows, photo in zip(features, queries.photos, strict=True):
            rows.copy_(photo.features)
        scales = features.norm(dim=2).clamp_min(1e-6) * size**-0.5
        regions = self.region_branch(features.div_(scales[..., None]).flatten(0, 1))
        regions = regions.unflatten(0, boxes.shape[:2]) + self.placement(geometry(boxes))
        text = queries.phrases.embeddings.float()
        text = F.layer_norm(text, text.shape[1:])
        return Embedded(features, scales, regions, boxes, self.phrase_branch(text))

    def detect(
        self, queries: Queries, embedded: Embedded, photo_of: Tensor, phrase_of: Tensor
    ) -> Detections:
        detected = detector_logits(queries.phrases, embedded.features, photo_of, phrase_of)
        detected = detected * embedded.scales[photo_of]
        phrases = embedded.phrases[phrase_of]
        tuned_keys = self.retune(phrases) * phrases.shape[1] ** -0.5
        logits = detected + dot_with_regions(tuned_keys, embedded.regions, photo_of)

        peak, best = logits.max(1)
        seen = _rows(embedded.regions, photo_of, best[:, None])[:, 0]
        strengths = torch.stack(
            [detected.amax(1), detected.logsumexp(1), detected.mean(1), peak.detach()], dim=1
        )
        evidence = torch.cat([phrases, seen * phrases, strengths - USUAL_LOGIT], dim=1)
        return Detections(detected, logits, strengths[:, 0] + self.presence(evidence)[:, 0])

    def rank(
        self,
        queries: Queries,
        embedded: Embedded,
        detections: Detections,
        photo_of: Tensor,
        phrase_of: Tensor,
    ) -> Ranking:
        logits, best = detections.logits.topk(
            min(self.settings.shortlist, detections.logits.shape[1])
        )
        with torch.autocast(photo_of.device.type, enabled=False):
            shortlist = build_shortlist(
                _rows(embedded.boxes, photo_of, best),
                self.dropout(_rows(embedded.regions, photo_of, best).float()),
                logits.detach(),
                detections.detected.gather(1, best),
                self.settings.unions,
            )
        look, weigh, shift = self.condition(embedded.phrases)[phrase_of, None].chunk(3, dim=2)
        tokens = shortlist.features * (1 + look) + self.cues(shortlist.cues) * (1 + weigh) + shift
        for layer in self.attention:
            tokens = layer(tokens, shortlist.relations)

        weights, concept_logits = self.assigner(queries.phrases.vectors(), queries.texts)
        concepts = self.concepts.each(tokens.flatten(0, 1))
        fused = fuse(concepts.unflatten(0, tokens.shape[:2]), weights[phrase_of, None])
        boxes = shortlist.boxes
        if self.regressor:
            moves = self.regressor(fused).float().tanh()
            boxes = (boxes + LARGEST_MOVE * moves * sides(boxes)).clamp(0, 1)
            boxes = torch.cat([boxes[..., :2], boxes[..., 2:].maximum(boxes[..., :2])], dim=2)
        logits = shortlist.logits + SCORE_GAIN * self.classifier(fused)[..., 0].float()
        return Ranking(shortlist.boxes, boxes, logits, tokens, concepts, concept_logits)

    def jointly(
        self, queries: Queries, embedded: Embedded, ranking: Ranking, pair_of: Tensor
    ) -> Tensor | None:
        """Each query's logits, given its caption. A phrase that is not in one keeps its own."""
        if not self.joint:
            return None
        logits = ranking.logits[pair_of]
        mentions = find_mentions(queries)
        if not mentions.queries:
            return logits
        rows = torch.tensor(mentions.queries, device=logits.device)
        top, best = logits[rows].topk(min(JOINT_CANDIDATES, logits.shape[1]))
        tokens, boxes = (
            _rows(part, pair_of[rows], best) for part in (ranking.tokens, ranking.boxes.detach())
        )
        changes = self.joint(
            mentions, embedded.phrases[queries.phrase_of[rows]], tokens, boxes, top
        )
        # The best candidates share out their own probability; the rest keep theirs.
        updated = (top + changes).log_softmax(1) + top.logsumexp(1, keepdim=True)
        return logits.index_put((rows[:, None], best), updated)

    def forward(self, queries: Queries) -> Outputs:
        photo_of, phrase_of, pair_of = queries.distinct()
        embedded = self.embed(queries)
        detections = self.detect(queries, embedded, photo_of, phrase_of)
        ranking = self.rank(queries, embedded, detections, photo_of, phrase_of)
        joint = self.jointly(queries, embedded, ranking, pair_of) if any(queries.captions) else None
        return Outputs(
            boxes=ranking.boxes[pair_of] * queries.frames(),
            logits=ranking.logits[pair_of].log_softmax(1),
            presence=detections.presence[pair_of],
            caption_logits=None if joint is None else joint.log_softmax(1),
        )

    def instances(self, queries: Queries) -> Instances:
        """From the first correction: the second ranks boxes around a phrase's objects together."""
        found = self.detect(queries, self.embed(queries), queries.photo_of, queries.phrase_of)
        return Instances.ranked(queries.proposals()[0], found.logits, found.presence)

    def forward_training(self, batch: Queries) -> RankerOutputs:
        photo_of, phrase_of, pair_of = batch.distinct()
        embedded = self.embed(batch)
        detections = self.detect(batch, embedded, photo_of, phrase_of)
        ranking = self.rank(batch, embedded, detections, photo_of, phrase_of)
        return RankerOutputs(
            regions=embedded.boxes[batch.photo_of],
            region_logits=detections.logits[pair_of],
            proposed=ranking.proposed[pair_of],
            boxes=ranking.boxes[pair_of],
            logits=ranking.logits[pair_of],
            caption_logits=self.jointly(batch, embedded, ranking, pair_of),
            presence=detections.presence[pair_of],
            foreign_presence=self.detect(batch, embedded, *batch.foreign_pairs()).presence,
            concepts=ranking.concepts,
            concept_logits=ranking.concept_logits,
        )

    def votes(self) -> bool:
        """An untrained head has no probabilities to vote with, and must answer as the detector."""
        return self.settings.voting and bool(self.classifier.weight.any())

    def parameter_groups(self) -> list[dict[str, Any]]:
        return decayed(self, 0.1)


def _rows(table: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """table[first[:, None], second], with a much cheaper backward pass."""
    flat = (first[:, None] * table.shape[1] + second).flatten()
    return table.flatten(0, 1).index_select(0, flat).unflatten(0, second.shape)
