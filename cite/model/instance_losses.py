"""What the instance head learns from: a batch's objects, crops around them, and the losses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cite.boxes import area, iou, lies_in
from cite.model.assignments import Assigner
from cite.model.base import Criterion, Losses
from cite.model.losses import box_loss
from cite.model.records import Queries
from cite.model.refiner import Votes, cut_crops, mirrored, to_edges
from cite.regions import Regions

POSITIVE_IOU = 0.4
NEAREST_IOU = 0.1  # an object with no such box still gets its nearest, down to this
BOX_WEIGHT, EDGE_WEIGHT, VOTE_WEIGHT, CROP_WEIGHT = 2, 5, 0.25, 0.3
VOTE_TOLERANCE = 0.04  # of a box's side
CANDIDATE_SHARE = 0.25  # of the crops; the rest are of objects, displaced
DISPLACEMENT, LARGEST_DISPLACEMENT = 0.12, 0.3  # of an edge, in the box's sides
LIGHTING, TINT = 0.2, 0.06  # deviations of a crop's contrast and brightness, and of its colour


class Objects(NamedTuple):
    """One photo's labels, in [0, 1]."""

    boxes: Tensor  # (T, 4)
    classes: Tensor  # (T,)
    ignored: Tensor  # (I, 4)
    ignored_classes: Tensor  # (I,)
    labelled: Tensor  # (classes,): whether the photo's labels speak of the class

    @classmethod
    def of(cls, batch: Queries, columns: Tensor, classes: int) -> list[Objects]:
        frames, photos = batch.frames(), []
        for photo in range(len(batch.photos)):
            own, fields = batch.photo_of == photo, []
            for padded in (batch.parts, batch.ignored):
                boxes = padded[own] / frames[own]
                query, place = (area(boxes) > 0).nonzero(as_tuple=True)
                fields += [boxes[query, place], columns[own][query]]
            labelled = columns[own].bincount(minlength=classes) > 0
            photos.append(cls(*fields, labelled))  # type: ignore[call-arg]
        return photos

    def nearest(self, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each box: its IoU with the nearest object, and that one's box and class."""
        if not len(self.boxes):
            return boxes.new_zeros(len(boxes)), boxes, self.classes.new_zeros(len(boxes))
        overlaps, nearest = iou(boxes, self.boxes).max(1)
        return overlaps, self.boxes[nearest], self.classes[nearest]

    def counted(self, boxes: Tensor) -> Tensor:
        """(N, classes): whether it would be a mistake to call a box so, if it is no such object."""
        kinds = F.one_hot(self.ignored_classes, len(self.labelled))
        crowded = lies_in(boxes, self.ignored).float() @ kinds.float()
        return self.labelled & (crowded == 0)


class Crops(NamedTuple):
    pixels: Tensor  # (N, 3, SIDE, SIDE)
    edges: Tensor  # (N, 4): of the nearest object
    classes: Tensor  # (N,): the same
    positive: Tensor  # (N,): whether that object is near enough
    counted: Tensor  # (N, classes)


class InstanceOutputs(NamedTuple):
    objects: list[Objects]
    regions: Sequence[Any]  # each photo's corrected boxes and their logits
    crops: Crops
    votes: Votes
    crop_logits: Tensor
    concept_logits: Tensor | None


def sample_crops(
    photos: Sequence[Regions],
    objects: Sequence[Objects],
    candidates: Sequence[Tensor],
    class_counts: Tensor,
    count: int,
) -> Crops:
    """About `count` crops, mirrored and lit at random. Rare classes get more than their share."""
    odds = torch.cat([class_counts[own.classes] for own in objects]).rsqrt()
    wanted = round(count * (1 - CANDIDATE_SHARE))
    drawn = odds.multinomial(wanted, replacement=True) if len(odds) else odds.long()
    repeats = drawn.bincount(minlength=len(odds)).split([len(own.boxes) for own in objects])
    further = max(1, (count - len(drawn)) // len(photos))
    parts = []
    for photo, own, found, times in zip(photos, objects, candidates, repeats, strict=True):
        assert photo.pixels is not None
        boxes = own.boxes.repeat_interleave(times, dim=0)
        moves = DISPLACEMENT * torch.randn_like(boxes) * (0.3 + torch.rand_like(boxes[:, :1]))
        sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        boxes = boxes + moves.clamp(-LARGEST_DISPLACEMENT, LARGEST_DISPLACEMENT) * sides
        boxes = torch.cat([boxes, found[torch.randint(len(found), (further,))]])
        overlaps, targets, classes = own.nearest(boxes)
        labels = to_edges(targets, boxes), classes, overlaps > POSITIVE_IOU, own.counted(boxes)
        parts.append(Crops(cut_crops(photo.pixels, boxes), *labels))
    crops = Crops(*map(torch.cat, zip(*parts, strict=True)))

    def noise(channels: int) -> Tensor:
        return torch.randn_like(crops.pixels[:, :channels, :1, :1])

    flipped = noise(1) > 0
    pixels = crops.pixels.flip(3).where(flipped, crops.pixels)
    return crops._replace(
        pixels=pixels * (1 + LIGHTING * noise(1)) + (LIGHTING * noise(1) + TINT * noise(3)),
        edges=mirrored(crops.edges).where(flipped[:, 0, 0], crops.edges),
    )


@dataclass
class InstanceCriterion(Criterion):
    """A box's probability should be its IoU with an object of that class (Li et al., 2020)."""

    assigner: Assigner
    l1: float

    def __call__(self, outputs: InstanceOutputs, batch: Queries) -> Losses:
        losses = self._of_regions(outputs, batch) | self._of_crops(outputs)
        if outputs.concept_logits is not None:
            losses["sparsity"] = self.l1 * self.assigner.penalty(outputs.concept_logits).mean()
        return losses

    def _of_regions(self, outputs: InstanceOutputs, batch: Queries) -> Losses:
        parts = map(_assign, batch.photos, outputs.objects, strict=True)
        positive, targets, classes, counted = map(torch.cat, zip(*parts, strict=True))
        boxes, logits = map(torch.cat, zip(*outputs.regions, strict=True))
        quality = positive * _paired_iou(boxes.detach(), targets)
        wanted = F.one_hot(classes, logits.shape[1]) * quality[:, None]
        errors = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        errors = errors * (logits.sigmoid() - wanted).square() * (counted | (wanted > 0))
        return {
            "class": errors.sum() / quality.sum().clamp_min(1),
            "box": BOX_WEIGHT * box_loss(boxes[positive], targets[positive], quality[positive]),
        }

    def _of_crops(self, outputs: InstanceOutputs) -> Losses:
        crops, votes, logits = outputs.crops, outputs.votes, outputs.crop_logits
        edges = votes.edges
        quality = crops.positive * _paired_iou(edges.detach(), crops.edges)
        wanted = F.one_hot(crops.classes, logits.shape[1]) * quality[:, None]
        errors = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        distances = (votes.places - crops.edges[..., None]).abs()
        surprise = -(votes.log_weights - distances / VOTE_TOLERANCE).logsumexp(2)
        misplaced = EDGE_WEIGHT * (edges - crops.edges).abs() + VOTE_WEIGHT * surprise
        return {
            "edges": misplaced[crops.positive].mean(1).sum() / crops.positive.sum().clamp_min(1),
            "crop_class": CROP_WEIGHT * (errors * (crops.counted | (wanted > 0))).sum(1).mean(),
        }


def _assign(photo: Regions, objects: Objects) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each region: whether it stands for an object, its box and class, and what counts."""
    boxes = photo.unit_boxes
    overlaps, targets, classes = objects.nearest(boxes)
    positive = overlaps > POSITIVE_IOU
    if len(objects.boxes):
        best, nearest = iou(objects.boxes, boxes).max(1)
        (near,) = (best > NEAREST_IOU).nonzero(as_tuple=True)
        # Objects may share their nearest region, which the last of them takes on any device.
        owners = torch.full_like(classes, -1).scatter_reduce(0, nearest[near], near, "amax")
        taken = owners >= 0
        positive = positive | taken
        targets[taken] = objects.boxes[owners[taken]]
        classes[taken] = objects.classes[owners[taken]]
    return positive, targets, classes, objects.counted(boxes) & (area(boxes) > 0)[:, None]


def _paired_iou(first: Tensor, second: Tensor) -> Tensor:
    return iou(first[:, None], second[:, None])[:, 0, 0]
