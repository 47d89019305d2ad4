"""The paper's network (its Figure 1). With K=1 it is the Similarity Network."""

import math
from itertools import pairwise
from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from cite.abilities import Can
from cite.boxes import spatial_features
from cite.errors import CiteError
from cite.model.assignments import Assigner, Assignment, Learned
from cite.model.base import NETWORKS, Architecture, Criterion, Network, TrainsOn
from cite.model.criteria import PairCriterion
from cite.model.layers import Block, ConceptEmbeddings
from cite.model.records import Outputs, PairLogits, Pairs, Queries, Sizes
from cite.model.separate import SeparateNetworks

# Pairs scored at once: on a CPU, few enough for the activations to stay in cache.
TILE = {"cpu": 1024}
LARGE_TILE = 1 << 17


@NETWORKS.register("similarity")
class Similarity(Architecture):
    spatial: Literal[0, 5, 8] = 5
    spatial_gain: PositiveFloat = 1.0
    square_root: bool = False  # of the region features, which keeps a few from dominating
    # What becomes of the K embeddings' parameters: "wider" and "deeper" spend as many on one
    # embedding, and "separate" gives each concept a whole network.
    layout: Literal["conditional", "wider", "deeper", "separate"] = "conditional"

    trains_on: ClassVar[TrainsOn] = "pairs"

    def criterion(self, assigner: Assigner) -> Criterion:
        return PairCriterion(assigner, self.l1)

    def needs(self) -> dict[Can, str]:
        advice = "Stored features already include the spatial values. Set model.spatial=0."
        return {Can.ENCODE_PHOTOS: advice} if self.spatial else {}

    def departures(self) -> list[str]:
        changes = {
            "region features get a signed square root": self.square_root,
            f"spatial values are multiplied by {self.spatial_gain:g}": self.spatial
            and self.spatial_gain != 1,
        }
        return [change for change, made in changes.items() if made]

    def build(self, sizes: Sizes, assignment: Assignment) -> Network:
        if self.layout != "separate":
            if self.layout != "conditional" and assignment != Learned(name=assignment.name):
                raise CiteError(f"model.layout={self.layout} has one embedding: leave assign out.")
            return SimilarityNetwork(self, sizes, assignment)
        single = self.model_copy(update={"K": 1, "layout": "conditional"})
        return SeparateNetworks(
            [single.build(sizes, Learned()) for _ in range(self.K)],
            assignment.build(self.K, sizes.phrase, 4 * self.M),
        )


def further_widths(concepts: int, width: int) -> list[int]:
    """K layers, from and back to M values, with the weights of K - 1 more embeddings (4M x M)."""
    if concepts == 1:
        return []
    # With inner width xM: (K - 2) x^2 + 2 x = 4 (K - 1).
    inner = 4 * (concepts - 1) / (1 + math.sqrt(1 + 4 * (concepts - 1) * (concepts - 2)))
    return [width, *[round(inner * width)] * (concepts - 1), width]


def _signed_root(features: Tensor) -> Tensor:
    """L2-normalised. `rsqrt` is quicker than `sqrt`."""
    if features.requires_grad:  # the root is infinitely steep at zero, where ReLUs put most values
        return F.normalize(features * features.abs().clamp_min(1e-5).rsqrt())
    roots = features.abs().add_(1e-20).rsqrt_().mul_(features)
    return roots.div_(roots.norm(dim=1, keepdim=True).clamp_min(1e-12))


class Branch(nn.Module):
    def __init__(self, inputs: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.first = Block(inputs, hidden)
        self.second = nn.Linear(hidden, hidden)

    def forward(self, rows: Tensor) -> Tensor:
        embedded = self.second(self.dropout(self.first(rows)))
        return F.normalize(embedded.float()).to(embedded.dtype)


class SimilarityNetwork(Network):
    def __init__(self, settings: Similarity, sizes: Sizes, assignment: Assignment) -> None:
        super().__init__()
        self.settings = settings
        hidden = 4 * settings.M
        self.region_branch = Branch(sizes.region + settings.spatial, hidden, settings.dropout)
        self.phrase_branch = Branch(sizes.phrase, hidden, settings.dropout)
        self.joint = Block(hidden, hidden)
        concepts = settings.K if settings.layout == "conditional" else 1
        width = settings.M * (settings.K if settings.layout == "wider" else 1)
        self.concepts = ConceptEmbeddings(hidden, concepts, width)
        widths = further_widths(settings.K, width) if settings.layout == "deeper" else []
        self.further = nn.Sequential(*(Block(*sizes) for sizes in pairwise(widths)))
        self.classifier = nn.Linear(width, 1)
        self.assigner = assignment.build(concepts, sizes.phrase, hidden)

    def region_inputs(self, features: Tensor, unit_boxes: Tensor) -> Tensor:
        features = features.float()
        if self.settings.square_root:
            features = _signed_root(features)
        spatial = self.settings.spatial_gain * spatial_features(unit_boxes, self.settings.spatial)
        return torch.cat([features, spatial], dim=1)

    def score(self, regions: Tensor, phrases: Tensor, weights: Tensor) -> Tensor:
        """Embedded pairs (N, H), (N, H) and concept weights (N, K) -> logits (N,)."""
        fused = self.concepts(self.joint(regions * phrases), weights)
        return self.classifier(self.further(fused))[:, 0]

    def forward_training(self, batch: Pairs) -> list[PairLogits]:
        features = batch.phrases.vectors()
        weights, concept_logits = self.assigner(features, batch.texts)
        regions = self.region_branch(self.region_inputs(batch.regions, batch.unit_boxes))
        logits = self.score(
            regions.index_select(0, batch.pair_region),
            self.phrase_branch(features).index_select(0, batch.pair_phrase),
            weights.index_select(0, batch.pair_phrase),
        )
        return [PairLogits(logits, concept_logits)]

    def forward(self, queries: Queries) -> Outputs:
        return Outputs.independent(queries.proposals()[0], self.score_all(queries))

    @torch.no_grad()
    def score_all(self, queries: Queries) -> Tensor:
        """(Q, R): `score` for every pair in evaluation, with each repeated part computed once."""
        features = queries.phrases.vectors()
        phrases = self.phrase_branch(features)
        # Fusion and the classifier are both linear: together, one vector a phrase.
        weights = self.assigner(features, queries.texts).weights
        readouts = (weights[:, :, None] * self.classifier.weight).flatten(1)
        blocks: list[Any] = [self.joint, self.concepts.embed, *self.further]
        layers = [[part.to(phrases.dtype) for part in block.folded()] for block in blocks]
        counts = [len(photo.boxes) for photo in queries.photos]
        # A photo at a time, while its features are in the CPU's cache.
        inputs = phrases.new_empty(sum(counts), self.region_branch.first.linear.in_features)
        for rows, photo in zip(inputs.split(counts), queries.photos, strict=True):
            rows.copy_(self.region_inputs(photo.features, photo.unit_boxes))
        embedded = self.region_branch(inputs)

        photo_of, phrase_of, pair_of = queries.distinct()
        asked = phrase_of.split(photo_of.bincount(minlength=len(counts)).tolist())
        logits = readouts.new_full((len(phrase_of), max(counts)), -torch.inf)
        tile, row = TILE.get(phrases.device.type, LARGE_TILE), 0
        with torch.autocast(phrases.device.type, enabled=False):  # the readout needs float32
            for regions, of_photo in zip(embedded.split(counts), asked, strict=True):
                for chosen in of_photo.split(max(1, tile // len(regions))):
                    hidden = phrases[chosen, None] * regions
                    for weight, bias in layers:
                        hidden = F.linear(hidden, weight, bias).relu_()
                    scores = hidden.float() @ readouts[chosen, :, None]
                    logits[row : row + len(chosen), : len(regions)] = scores[..., 0]
                    row += len(chosen)
        return logits[pair_of] + self.classifier.bias

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The penalties of the authors' code."""
        decays = {
            5e-4: [block.linear.weight for block in self.modules() if isinstance(block, Block)],
            1e-3: [self.region_branch.second.weight, self.phrase_branch.second.weight],
            5e-3: [self.classifier.weight],
        }
        decayed = {id(weight) for weights in decays.values() for weight in weights}
        decays[0.0] = [weight for weight in self.parameters() if id(weight) not in decayed]
        return [{"params": weights, "weight_decay": decay} for decay, weights in decays.items()]
