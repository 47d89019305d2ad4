"""What the heads share that re-rank and correct a frozen detector's shortlist."""

from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from cite.abilities import Can
from cite.model.assignments import Assignment
from cite.model.base import Architecture, Network, decayed
from cite.model.captions import JointScorer, find_mentions
from cite.model.layers import Block, BoxAttention, ConceptEmbeddings, fuse, mlp, silent
from cite.model.records import Outputs, Queries, Sizes, Stages
from cite.model.shortlist import CUES, GEOMETRY, Shortlist, build_shortlist, geometry, pick, sides
from cite.model.zero_shot import NEEDS_DETECTOR
from cite.phrases import Phrases

JOINT_CANDIDATES = 10
SCORE_GAIN = 3  # lets a classifier that starts at zero reach the detector's scale in few steps
LARGEST_MOVE = 0.49  # of an edge, in the box's own width or height


class Reranker(Architecture):
    M: int = Field(default=24, ge=1, le=512, strict=True)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    shortlist: int = Field(default=20, ge=2, le=256)  # boxes for each phrase
    unions: int = Field(default=9, ge=0)  # running unions of the best boxes, for plural phrases
    layers: int = Field(default=2, ge=0, le=12)  # of attention among the candidates
    regression: bool = True  # correct the boxes, from the concept embeddings
    joint: bool = True  # predict a caption's phrases together
    # Of the ranking loss: 0 rewards any hit, and 1 shares the reward among all hits.
    spread: float = Field(default=0.5, ge=0, le=1)
    voting: bool = True  # average and rescore overlapping candidates

    starts_well: ClassVar[bool] = True

    def needs(self) -> dict[Can, str]:
        return {Can.SCORE_REGIONS: NEEDS_DETECTOR.format(self.name)}


class Ranking(NamedTuple):
    """For some (photo, phrase) pairs, the shortlist."""

    proposed: Tensor  # (pairs, C, 4) in [0, 1]
    boxes: Tensor  # the same, corrected
    logits: Tensor  # (pairs, C)
    tokens: Tensor  # (pairs, C, H)
    concepts: Tensor  # (pairs * C, K, M)
    fused: Tensor  # (pairs, C, M)


class RerankerNetwork(Network):
    """Every correction starts at zero."""

    def __init__(
        self, settings: Reranker, sizes: Sizes, assignment: Assignment, assigned: int
    ) -> None:
        """`assigned` is the width of `assigned_by`. Checkpoints rely on the layers' order."""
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
        self.assigner = assignment.build(settings.K, assigned, hidden)

    @property
    def reads_captions(self) -> bool:
        return self.joint is not None

    def embed_regions(self, queries: Queries, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The detector's features at unit scale, their former scales, and their embeddings."""
        size = queries.photos[0].features.shape[1]
        # In place: this is by far the largest array of a step.
        features = boxes.new_empty(*boxes.shape[:2], size)
        for rows, photo in zip(features, queries.photos, strict=True):
            rows.copy_(photo.features)
        scales = features.norm(dim=2).clamp_min(1e-6) * size**-0.5
        regions = self.region_branch(features.div_(scales[..., None]).flatten(0, 1))
        regions = regions.unflatten(0, boxes.shape[:2]) + self.placement(geometry(boxes))
        return features, scales, regions

    def embed_text(self, phrases: Phrases) -> Tensor:
        text = phrases.embeddings.float()
        return self.phrase_branch(F.layer_norm(text, text.shape[1:]))

    def shortlist(
        self, boxes: Tensor, regions: Tensor, photo_of: Tensor, logits: Tensor, detected: Tensor
    ) -> tuple[Shortlist, Tensor]:
        """By the head's logits (pairs, R), with the detector's. Also gives the boxes' numbers."""
        logits, best = logits.topk(min(self.settings.shortlist, logits.shape[1]))
        with torch.autocast(photo_of.device.type, enabled=False):
            shortlist = build_shortlist(
                pick(boxes, photo_of, best),
                self.dropout(pick(regions, photo_of, best).float()),
                logits.detach(),
                detected.gather(1, best),
                self.settings.unions,
            )
        return shortlist, best

    def candidates(self, shortlist: Shortlist, conditions: Tensor) -> Tensor:
        """(pairs, C, H), given `condition` of each pair's phrase."""
        look, weigh, shift = conditions[:, None].chunk(3, dim=2)
        return shortlist.features * (1 + look) + self.cues(shortlist.cues) * (1 + weigh) + shift

    def judge(self, shortlist: Shortlist, tokens: Tensor, weights: Tensor) -> Ranking:
        """The candidates attend to each other, and then meet the concepts, by `weights`."""
        for layer in self.attention:
            tokens = layer(tokens, shortlist.relations)
        concepts = self.concepts.each(tokens.flatten(0, 1))
        fused = fuse(concepts.unflatten(0, tokens.shape[:2]), weights[:, None])
        boxes = shortlist.boxes
        if self.regressor:
            moves = self.regressor(fused).float().tanh()
            boxes = (boxes + LARGEST_MOVE * moves * sides(boxes)).clamp(0, 1)
            boxes = torch.cat([boxes[..., :2], boxes[..., 2:].maximum(boxes[..., :2])], dim=2)
        logits = shortlist.logits + SCORE_GAIN * self.classifier(fused)[..., 0].float()
        return Ranking(shortlist.boxes, boxes, logits, tokens, concepts, fused)

    def jointly(
        self, queries: Queries, phrases: Tensor, ranking: Ranking, pair_of: Tensor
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
            pick(part, pair_of[rows], best) for part in (ranking.tokens, ranking.boxes.detach())
        )
        changes = self.joint(mentions, phrases[rows], tokens, boxes, top)
        # The best candidates share out their own probability; the rest keep theirs.
        updated = (top + changes).log_softmax(1) + top.logsumexp(1, keepdim=True)
        return logits.index_put((rows[:, None], best), updated)

    def outputs(
        self, queries: Queries, phrases: Tensor, ranking: Ranking, presence: Tensor, pair_of: Tensor
    ) -> Outputs:
        """`phrases` is of each query, and the next two of each pair."""
        joint = self.jointly(queries, phrases, ranking, pair_of) if any(queries.captions) else None
        return Outputs(
            boxes=ranking.boxes[pair_of] * queries.frames(),
            logits=ranking.logits[pair_of].log_softmax(1),
            presence=presence[pair_of],
            caption_logits=None if joint is None else joint.log_softmax(1),
        )

    def stages(
        self,
        batch: Queries,
        boxes: Tensor,
        logits: Tensor,
        phrases: Tensor,
        ranking: Ranking,
        pair_of: Tensor,
    ) -> Stages:
        """`boxes` and `logits` are all those that the shortlist was drawn from."""
        return Stages(
            regions=boxes[batch.photo_of],
            region_logits=logits[pair_of],
            proposed=ranking.proposed[pair_of],
            boxes=ranking.boxes[pair_of],
            logits=ranking.logits[pair_of],
            caption_logits=self.jointly(batch, phrases, ranking, pair_of),
        )

    def votes(self) -> bool:
        """An untrained head has no probabilities to vote with, and must answer as the detector."""
        return self.settings.voting and bool(self.classifier.weight.any())

    def parameter_groups(self) -> list[dict[str, Any]]:
        return decayed(self, 0.1)
