"""From a network's boxes to a box for each object: for validation, evaluation and `detect`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from cite.boxes import area, intersection
from cite.model.decoding import Calibration
from cite.model.records import Instances

NMS_IOU = 0.5
MOST_CANDIDATES = 3000  # of one phrase in one photo
# A group's members lie this much inside it, and have at least this share of its odds.
MEMBER_INSIDE, MEMBER_ODDS = 0.85, 0.25
MEMBERS_COVER = 0.3  # of a group's box, at least


class BoxCalibration(Calibration):
    """Turns a box's logit into the probability that it is right. `threshold` is on that."""

    gap: float = Field(default=0.0, ge=0)  # the cost of lying below the phrase's best box
    first: float = Field(default=0.0, ge=0, le=1)  # what that best box must score, for any to count


class Detected(NamedTuple):
    """N objects, by query and then by score."""

    query: Tensor  # (N,)
    boxes: Tensor  # (N, 4) pixels
    logits: Tensor  # (N,): the network's own
    scores: Tensor  # (N,): the probability that the box is right
    confident: Tensor  # (N,): whether that reaches the model's own threshold

    @classmethod
    def joined(cls, parts: Sequence[Detected]) -> Detected:
        whole = cls(*map(torch.cat, zip(*parts, strict=True)))
        return whole.select(whole.query.argsort(stable=True))

    def select(self, rows: Tensor | slice) -> Detected:
        return Detected(*(values[rows] for values in self))


def decode_instances(
    instances: Instances, calibration: BoxCalibration, threshold: float | None = None
) -> Detected:
    """A lower threshold only adds boxes. Without one, the calibration decides."""
    boxes, logits = instances.boxes.float().cpu(), instances.logits.float().cpu()
    gaps = (logits.amax(1, keepdim=True) - logits).nan_to_num()
    scores = calibration.probabilities(logits - calibration.gap * gaps)
    confident = scores >= calibration.threshold
    confident &= scores.amax(1, keepdim=True) >= calibration.first
    accepted = (confident if threshold is None else scores >= threshold) & (logits > -torch.inf)
    has_groups = torch.tensor(instances.has_groups).expand(len(logits))
    chosen = [torch.empty(0, 2, dtype=torch.long)]
    for query in accepted.any(1).nonzero()[:, 0].tolist():
        own, strengths = boxes[query], logits[query]
        weakest = strengths[accepted[query]].min() + math.log(MEMBER_ODDS)
        count = min(int((strengths >= weakest).sum()), MOST_CANDIDATES)
        order = strengths.topk(count).indices
        kept, is_group = distinct_boxes(own[order], strengths[order])
        order = order[kept[~is_group] if has_groups[query] else kept]
        order = order[accepted[query, order]]
        chosen.append(torch.stack([torch.full_like(order, query), order], dim=1))
    rows, columns = torch.cat(chosen).T
    fields = boxes, logits, scores, confident
    return Detected(rows, *(values[rows, columns] for values in fields))


def distinct_boxes(boxes: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """(N, 4), (N,) -> the rows that NMS keeps, and whether each is a box around several others."""
    from torchvision.ops import nms

    kept = nms(boxes, logits, NMS_IOU)
    kept = kept[area(boxes[kept]) > 0]
    boxes, logits = boxes[kept], logits[kept]
    shared, areas = intersection(boxes, boxes), area(boxes)
    members = (shared >= MEMBER_INSIDE * areas) & (areas < areas[:, None])
    members = members & (logits >= logits[:, None] + math.log(MEMBER_ODDS))
    return kept, (members.sum(1) > 1) & ((shared * members).sum(1) >= MEMBERS_COVER * areas)
