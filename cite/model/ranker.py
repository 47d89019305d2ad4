"""A conditional head that re-ranks and corrects a frozen detector's shortlist."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from cite.boxes import area, best_iou, iou
from cite.model.assignments import Assignment
from cite.model.base import NETWORKS, Architecture, Network
from cite.model.captions import JointScorer, find_mentions
from cite.model.layers import Block, BoxAttention, ConceptEmbeddings, mlp, silent
from cite.model.losses import box_loss, concept_overlap, logistic_loss, ranking_loss
from cite.model.records import Answers, Queries
from cite.model.shortlist import (
    CUES,
    GEOMETRY,
    USUAL_LOGIT,
    build_shortlist,
    dot_with_regions,
    geometry,
    sides,
)
from cite.model.voting import vote
from cite.words import foreign_to

JOINT_CANDIDATES = 10
SCORE_GAIN = 3  # lets a classifier that starts at zero reach the detector's scale in few steps
LARGEST_MOVE = 0.49  # of an edge, in the box's own width or height
BOX_WEIGHT, UNLIKELY_BOX_WEIGHT = 4, 0.02
REGRESSED_IOU = 0.3  # a candidate this near its target learns to move onto it


@NETWORKS.register("ranker")
class Ranker(Architecture):
    M: int = Field(default=24, ge=1, le=512, strict=True)
    shortlist: int = Field(default=20, ge=2, le=256)
    unions: int = Field(default=9, ge=0)
    layers: int = Field(default=2, ge=0, le=12)
    regression: bool = True
    joint: bool = True
    distinct: float = Field(default=0.0, ge=0)  # the weight of the term that keeps concepts apart
    spread: float = Field(default=0.5, ge=0, le=1)
    voting: bool = True

    needs_detector: ClassVar[bool] = True

    def build(self, region_size: int, phrase_size: int, assignment: Assignment) -> Network:
        return RankerNetwork(self, region_size, phrase_size, assignment)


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

    def __init__(
        self, settings: Ranker, region_size: int, phrase_size: int, assignment: Assignment
    ) -> None:
        super().__init__()
        self.settings = settings
        hidden = 4 * settings.M
        self.dropout = nn.Dropout(settings.dropout)
        self.region_branch = nn.Sequential(Block(region_size, hidden), nn.Linear(hidden, hidden))
        self.placement = nn.Linear(GEOMETRY, hidden)
        self.phrase_branch = nn.Sequential(
            Block(phrase_size - region_size, 2 * hidden),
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
        self.assigner = assignment.build(settings.K, phrase_size, hidden)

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
        text = F.layer_norm(queries.phrases[:, size:].float(), (queries.phrases.shape[1] - size,))
        return Embedded(features, scales, regions, boxes, self.phrase_branch(text))

    def detect(
        self, queries: Queries, embedded: Embedded, photo_of: Tensor, phrase_of: Tensor
    ) -> Detections:
        with torch.autocast(photo_of.device.type, enabled=False):
            keys = queries.phrases[phrase_of, : embedded.features.shape[2]].float()
            detected = (
                dot_with_regions(keys, embedded.features, photo_of) * embedded.scales[photo_of]
            )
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

        weights, concept_logits = self.assigner(queries.phrases.float(), queries.texts)
        concepts = self.concepts.each(tokens.flatten(0, 1))
        fused = (concepts.unflatten(0, tokens.shape[:2]) * weights[phrase_of, None, :, None]).sum(2)
        boxes = shortlist.boxes
        if self.regressor:
            moves = self.regressor(fused).float().tanh()
            boxes = (boxes + LARGEST_MOVE * moves * sides(boxes)).clamp(0, 1)
            boxes = torch.cat([boxes[..., :2], boxes[..., 2:].maximum(boxes[..., :2])], dim=2)
        logits = shortlist.logits + SCORE_GAIN * self.classifier(fused)[..., 0].float()
        return Ranking(shortlist.boxes, boxes, logits, tokens, concepts, concept_logits)

    def jointly(
        self, queries: Queries, embedded: Embedded, ranking: Ranking, pair_of: Tensor
    ) -> Tensor:
        """Each query's logits, given its caption. A phrase that is not in one keeps its own."""
        logits = ranking.logits[pair_of]
        mentions = find_mentions(queries)
        if not self.joint or not mentions.queries:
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

    def loss(self, queries: Queries) -> Tensor:
        photo_of, phrase_of, pair_of = queries.distinct()
        embedded = self.embed(queries)
        detections = self.detect(queries, embedded, photo_of, phrase_of)
        ranking = self.rank(queries, embedded, detections, photo_of, phrase_of)
        frames = _frames(queries)
        targets, spread = queries.targets / frames, self.settings.spread

        # The shortlist should hold the target, and the objects that a merged target is made of.
        answers = torch.cat([targets, queries.parts / frames], dim=1)
        useful = _best_overlap(embedded.boxes[queries.photo_of], answers)
        total = ranking_loss(detections.logits[pair_of], useful, spread=1.0)

        boxes, logits = ranking.boxes[pair_of], ranking.logits[pair_of]
        overlaps = best_iou(boxes.detach(), targets)
        total = total + ranking_loss(logits, overlaps, spread)
        if self.joint:
            joint_logits = self.jointly(queries, embedded, ranking, pair_of)
            total = total + ranking_loss(joint_logits, overlaps, spread)
        if self.regressor:
            start, nearest = iou(ranking.proposed[pair_of], targets).max(2)
            weights = (start >= REGRESSED_IOU) * (logits.detach().softmax(1) + UNLIKELY_BOX_WEIGHT)
            wanted = targets.take_along_dim(nearest[..., None], 1)
            total = total + BOX_WEIGHT * box_loss(boxes, wanted, weights)
        if self.settings.distinct:
            total = total + self.settings.distinct * concept_overlap(ranking.concepts)

        own = torch.where(area(targets).amax(1) > 0, 1.0, -1.0)
        foreign = self.detect(queries, embedded, *_foreign_pairs(queries)).presence
        labels = torch.cat([own, -torch.ones_like(foreign)])
        total = total + logistic_loss(torch.cat([detections.presence[pair_of], foreign]), labels)
        return total + self.settings.l1 * self.assigner.mean_penalty(
            ranking.concept_logits, queries.phrase_of
        )

    @torch.no_grad()
    def answer(self, queries: Queries, with_captions: bool = False) -> Answers:
        """The best candidate's logit is that of the phrase being in the photo at all."""
        return self.decide(queries, queries.distinct(), with_captions, self.votes())

    def votes(self) -> bool:
        """An untrained head has no probabilities to vote with, and must answer as the detector."""
        return self.settings.voting and bool(self.classifier.weight.any())

    def decide(
        self, queries: Queries, distinct: Sequence[Tensor], with_captions: bool, votes: bool
    ) -> Answers:
        photo_of, phrase_of, pair_of = distinct
        embedded = self.embed(queries)
        detections = self.detect(queries, embedded, photo_of, phrase_of)
        ranking = self.rank(queries, embedded, detections, photo_of, phrase_of)
        boxes = ranking.boxes[pair_of]
        logits = (
            self.jointly(queries, embedded, ranking, pair_of)
            if with_captions
            else ranking.logits[pair_of]
        )
        if votes:
            with torch.autocast(boxes.device.type, enabled=False):
                boxes, logits = vote(boxes, logits)
        logits = logits - logits.amax(1, keepdim=True) + detections.presence[pair_of, None]
        return Answers(boxes * _frames(queries), logits)

    def parameter_groups(self) -> list[dict[str, Any]]:
        matrices = [weight for weight in self.parameters() if weight.ndim > 1]
        vectors = [weight for weight in self.parameters() if weight.ndim <= 1]
        return [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]


def _rows(table: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """table[first[:, None], second], with a much cheaper backward pass."""
    flat = (first[:, None] * table.shape[1] + second).flatten()
    return table.flatten(0, 1).index_select(0, flat).unflatten(0, second.shape)


def _frames(queries: Queries) -> Tensor:
    """(Q, 1, 4): what turns each query's unit boxes into pixels."""
    sizes = queries.targets.new_tensor([photo.size * 2 for photo in queries.photos])
    return sizes[queries.photo_of, None]


def _best_overlap(boxes: Tensor, answers: Tensor) -> Tensor:
    """`best_iou`, without the work on padding: most queries have one or two answers."""
    query, answer = (area(answers) > 0).nonzero(as_tuple=True)
    overlaps = iou(answers[query, answer, None], boxes[query])[:, 0]
    rows = query[:, None].expand_as(overlaps)
    return boxes.new_zeros(boxes.shape[:2]).scatter_reduce(0, rows, overlaps, "amax")


def _foreign_pairs(queries: Queries) -> tuple[Tensor, Tensor]:
    """Each photo with the next photo's phrases, except those whose last word its own text uses."""
    asked: list[set[int]] = [set() for _ in queries.photos]
    texts: list[set[str]] = [set() for _ in queries.photos]
    for photo, phrase, caption in zip(
        queries.photo_of.tolist(), queries.phrase_of.tolist(), queries.captions, strict=True
    ):
        asked[photo].add(phrase)
        texts[photo] |= {queries.texts[phrase], caption}
    pairs = []
    for photo, own in enumerate(texts):
        is_foreign = foreign_to(own)
        donor = sorted(asked[(photo + 1) % len(asked)] - asked[photo])
        pairs += [(photo, phrase) for phrase in donor if is_foreign(queries.texts[phrase])]
    photo_of, phrase_of = queries.photo_of.new_tensor(pairs).view(-1, 2).T
    return photo_of, phrase_of
