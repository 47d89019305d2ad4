"""The losses of the paper's network and of the ranker, each term by its name."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cite.boxes import area, best_iou, iou
from cite.model.assignments import Assigner
from cite.model.base import Criterion, Losses
from cite.model.losses import box_loss, concept_overlap, logistic_loss, ranking_loss
from cite.model.records import PairLogits, Pairs, Queries, RankerOutputs, Stages

BOX_WEIGHT, UNLIKELY_BOX_WEIGHT = 4, 0.02
REGRESSED_IOU = 0.3  # a candidate this near its target learns to move onto it


@dataclass
class PairCriterion(Criterion):
    """The paper's: the logistic loss of each network's pairs, and lambda on the concept logits."""

    assigner: Assigner
    l1: float

    def __call__(self, outputs: Sequence[PairLogits], batch: Pairs) -> Losses:
        losses = [logistic_loss(part.logits, batch.labels[part.pairs]) for part in outputs]
        penalty = sparsity(self.assigner, self.l1, outputs[0].concept_logits, batch.phrase_of)
        return {"logistic": torch.stack(losses).sum()} | penalty


@dataclass
class RankerCriterion(Criterion):
    assigner: Assigner
    l1: float
    spread: float
    distinct: float
    regression: bool

    def __call__(self, outputs: RankerOutputs, batch: Queries) -> Losses:
        losses = stage_losses(outputs.stages, batch, self.spread, self.regression)
        if self.distinct:
            losses["distinct"] = self.distinct * concept_overlap(outputs.concepts)
        own = torch.where(area(batch.targets).amax(1) > 0, 1.0, -1.0)
        losses["presence"] = logistic_loss(
            torch.cat([outputs.presence, outputs.foreign_presence]),
            torch.cat([own, -torch.ones_like(outputs.foreign_presence)]),
        )
        return losses | sparsity(self.assigner, self.l1, outputs.concept_logits, batch.phrase_of)


def stage_losses(stages: Stages, batch: Queries, spread: float, regression: bool) -> Losses:
    frames = batch.frames()
    targets = batch.targets / frames
    # The shortlist should hold the target, and the objects that a merged target is made of.
    useful = _best_overlap(stages.regions, torch.cat([targets, batch.parts / frames], dim=1))
    overlaps = best_iou(stages.boxes.detach(), targets)
    losses = {
        "shortlist": ranking_loss(stages.region_logits, useful, spread=1.0),
        "ranking": ranking_loss(stages.logits, overlaps, spread),
    }
    if stages.caption_logits is not None:
        losses["caption"] = ranking_loss(stages.caption_logits, overlaps, spread)
    if regression:
        start, nearest = iou(stages.proposed, targets).max(2)
        likely = stages.logits.detach().softmax(1) + UNLIKELY_BOX_WEIGHT
        wanted = targets.take_along_dim(nearest[..., None], 1)
        losses["box"] = BOX_WEIGHT * box_loss(
            stages.boxes, wanted, (start >= REGRESSED_IOU) * likely
        )
    return losses


def sparsity(assigner: Assigner, l1: float, logits: Tensor | None, phrase_of: Tensor) -> Losses:
    """Over a batch's queries. Fixed assignments have no logits."""
    return {} if logits is None else {"sparsity": l1 * assigner.penalty(logits)[phrase_of].mean()}


def _best_overlap(boxes: Tensor, answers: Tensor) -> Tensor:
    """`best_iou`, without the work on padding: most queries have one or two answers."""
    query, answer = (area(answers) > 0).nonzero(as_tuple=True)
    overlaps = iou(answers[query, answer, None], boxes[query])[:, 0]
    rows = query[:, None].expand_as(overlaps)
    return boxes.new_zeros(boxes.shape[:2]).scatter_reduce(0, rows, overlaps, "amax")
