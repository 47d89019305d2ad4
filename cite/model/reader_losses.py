"""What the reader learns from: each query's answer, and every instance of the listed classes."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cite.boxes import area, best_iou, iou, lies_in
from cite.model.assignments import Assigner
from cite.model.base import Criterion, Losses
from cite.model.criteria import sparsity, stage_losses
from cite.model.losses import box_loss, ranking_loss
from cite.model.records import Queries, Stages
from cite.reading import plain_name

DIRECT_WEIGHT, CLASS_WEIGHT, OBJECT_BOX_WEIGHT, COLOUR_WEIGHT = 0.3, 3, 2, 2
# Absent phrases are few. Absent classes are chosen to be hard, and would make it doubt them all.
PRESENT_WEIGHT, ABSENT_WEIGHT, ABSENT_CLASS_WEIGHT = 0.8, 2.0, 0.5
MATCHED_IOU = 0.35  # at least


class ClassGrid(NamedTuple):
    """Each photo that lists its objects, with each class that the batch has of its data set."""

    photos: Tensor
    prompts: Tensor
    queries: Tensor  # the query that asks just that, or -1: then the class is absent

    @classmethod
    def of(cls, batch: Queries) -> ClassGrid:
        asked: dict[int, dict[int, int]] = defaultdict(dict)
        classes: dict[str, dict[int, int]] = defaultdict(dict)
        pairs = zip(batch.photo_of.tolist(), batch.phrase_of.tolist(), batch.listed, strict=True)
        for query, (photo, phrase, listed) in enumerate(pairs):
            if listed and (name := plain_name(batch.texts[phrase])):
                prompt = batch.prompt_rows[name, True]
                asked[photo][prompt], classes[batch.origins[photo]][prompt] = query, -1
        rows = [
            (photo, *pair)
            for photo, own in asked.items()
            for pair in (classes[batch.origins[photo]] | own).items()
        ]
        return cls(*batch.photo_of.new_tensor(rows).view(-1, 3).T)


class ReaderOutputs(NamedTuple):
    """The first five are of each query."""

    stages: Stages
    direct: Tensor
    fitting: Tensor
    presence: Tensor
    coloured: Tensor  # a log probability; 0 for a phrase with no colour
    concept_logits: Tensor | None
    grid: ClassGrid
    objects: Tensor  # (photos, R, 4) in [0, 1]
    class_logits: Tensor | None  # (the grid's rows, R)


@dataclass
class ReaderCriterion(Criterion):
    assigner: Assigner
    l1: float
    spread: float
    regression: bool

    def __call__(self, outputs: ReaderOutputs, batch: Queries) -> Losses:
        stages, frames = outputs.stages, batch.frames()
        losses = stage_losses(stages, batch, self.spread, self.regression)
        boxes, parts = stages.boxes.detach(), batch.parts / frames
        overlaps = best_iou(boxes, batch.targets / frames)
        losses["direct"] = DIRECT_WEIGHT * ranking_loss(outputs.direct, overlaps, self.spread)

        described = ~batch.photo_of.new_tensor(batch.listed).bool()
        fitting, singles = outputs.fitting[described], outputs.fitting.shape[1]
        qualities, _, found = _match(boxes[described, :singles], fitting, parts[described])
        losses["fitting"] = _focal(fitting, qualities).sum() / found.sum().clamp_min(1)

        present = area(parts).amax(1) > 0
        absent_weights = torch.where(described, ABSENT_WEIGHT, ABSENT_CLASS_WEIGHT)
        in_doubt = area(batch.ignored).amax(1) > 0
        losses["presence"] = F.binary_cross_entropy_with_logits(
            outputs.presence.float(),
            present.float(),
            torch.where(present, PRESENT_WEIGHT, absent_weights * ~in_doubt),
        )
        # Presence has other ways to learn this, which would leave a wrong colour its high score.
        coloured = outputs.coloured.float()
        verdicts = coloured.where(present, log_complement(coloured)) * (coloured < 0)
        losses["colours"] = -COLOUR_WEIGHT * verdicts.mean()
        if outputs.class_logits is not None:
            losses |= _class_losses(outputs, outputs.class_logits, parts, batch.ignored / frames)
        return losses | sparsity(self.assigner, self.l1, outputs.concept_logits, batch.phrase_of)


def log_complement(log_probabilities: Tensor) -> Tensor:
    return (1 + 1e-6 - log_probabilities.exp()).log()


def _class_losses(outputs: ReaderOutputs, logits: Tensor, parts: Tensor, ignored: Tensor) -> Losses:
    asked = (outputs.grid.queries >= 0).nonzero()[:, 0]
    queries, boxes = outputs.grid.queries[asked], outputs.objects[outputs.grid.photos[asked]]
    qualities, matched, found = _match(boxes.detach(), logits[asked], parts[queries])
    in_crowd = lies_in(boxes.detach(), ignored[queries]).any(2)
    targets, weights = torch.zeros_like(logits), torch.ones_like(logits)
    targets[asked], weights[asked] = qualities, (~in_crowd | (qualities > 0)).float()
    chosen = boxes.take_along_dim(matched[..., None], 1)
    return {
        "classes": CLASS_WEIGHT
        * (_focal(logits, targets) * weights).sum()
        / found.sum().clamp_min(1),
        "objects": OBJECT_BOX_WEIGHT * box_loss(chosen, parts[queries], found),
    }


@torch.no_grad()
def _match(boxes: Tensor, logits: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each object (Q, T, 4) takes one box (Q, R, 4), which is both near and likely.

    Gives each box's IoU with the object that took it; each object's box; and whether it has one.
    """
    overlaps = iou(objects, boxes)
    merit, matched = (
        overlaps**4 * (overlaps > MATCHED_IOU) * logits.sigmoid()[:, None] ** 0.7
    ).max(2)
    reached = overlaps.gather(2, matched[..., None])[..., 0] * (merit > 0)
    return torch.zeros_like(logits).scatter_reduce(1, matched, reached, "amax"), matched, merit > 0


def _focal(logits: Tensor, qualities: Tensor) -> Tensor:
    """The quality focal loss of each box."""
    surprise = F.binary_cross_entropy_with_logits(logits, qualities, reduction="none")
    return surprise * (logits.detach().sigmoid() - qualities).abs() ** 1.5
