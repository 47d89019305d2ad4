"""From a network's outputs to boxes and scores: for training, evaluation, `ground` and export."""

from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cite.boxes import HIT_IOU, iou
from cite.model.records import Instances, Outputs
from cite.model.voting import vote
from cite.registry import Settings

LEAST_LOGIT = -14  # in the calibration of a best box
LARGEST_SUPPORT = 5  # the same, for the logit of its being an object


class Calibration(Settings):
    """Turns a network's logits into probabilities: of presence, and of a box being right."""

    slope: float = Field(default=1.0, gt=0)
    intercept: float = 0.0
    threshold: float = Field(default=0.0, ge=0, le=1)  # a phrase with less presence is absent
    # A present phrase's best box is right with `accuracy` times the network's probability to
    # `power`. The boxes behind it keep their ratios to it.
    accuracy: float = Field(default=1.0, gt=0, le=1)
    power: float = Field(default=1.0, gt=0)
    # `presence` is at even odds. A box's score takes these odds that a phrase is in its photo.
    odds: float = Field(default=1.0, ge=1)
    # For the bare name of one object. Any instance is right, so a ranking's probability is split
    # among right boxes. Where its best has less than `unsure`, the surest object is the answer.
    unsure: float = Field(default=0.0, ge=0, le=1)
    support: tuple[float, float] = (0.0, 0.0)  # times `support_of` the answer, added to its logit

    def probabilities(self, logits: Tensor) -> Tensor:
        return torch.sigmoid(self.slope * logits.float() + self.intercept)


UNCALIBRATED = Calibration()


class Answers(NamedTuple):
    """Each query's best N boxes, in order."""

    boxes: Tensor  # (Q, N, 4) pixels
    scores: Tensor  # (Q, N): the probability that the box is a right answer
    found: Tensor  # (Q, N): false where a query has fewer than N
    presence: Tensor  # (Q,): the probability that the phrase is in the photo
    present: Tensor  # (Q,): whether that reaches the threshold

    def cpu(self) -> Answers:
        return Answers(*(values.cpu() for values in self))


def decode(
    outputs: Outputs,
    voting: bool = False,
    calibration: Calibration = UNCALIBRATED,
    top: int = 1,
    distinct: bool = False,
) -> Answers:
    """Of equal candidates the earlier wins. `distinct` drops those that overlap a better one."""
    boxes, logits = outputs.boxes.float(), outputs.logits.float()
    if voting:
        with torch.autocast(boxes.device.type, enabled=False):
            boxes, logits = vote(boxes, logits)
    if outputs.objects and calibration.unsure:
        boxes, logits = _with_surest(boxes, logits, outputs.objects, calibration.unsure)
    if top == 1:
        order = logits.argmax(1, keepdim=True)
    elif distinct:
        order = _without_overlaps(boxes, logits, top)
    else:
        order = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
    places = order.clamp_min(0)
    chosen = logits.gather(1, places).masked_fill(order < 0, -torch.inf)
    if outputs.fit is not None:
        chosen = chosen + outputs.fit[:, None]
    presence = calibration.probabilities(outputs.presence)
    likely = presence * calibration.odds / (1 + presence * (calibration.odds - 1))
    lift = (calibration.power - 1) * chosen[:, :1].clamp(LEAST_LOGIT, 0)
    if_present = calibration.accuracy * (chosen + lift).exp().clamp_max(1)
    boxes = boxes.gather(1, places[..., None].expand(-1, -1, 4))
    if outputs.objects and any(calibration.support):
        shift = support_of(boxes, outputs) @ boxes.new_tensor(calibration.support)[:, None]
        best = if_present[:, :1]
        if_present = if_present / (best + (1 - best) * (-shift).exp())
    return Answers(
        boxes=boxes,
        scores=likely[:, None] * if_present,
        found=chosen > -torch.inf,
        presence=presence,
        present=presence >= calibration.threshold,
    )


def support_of(boxes: Tensor, outputs: Outputs) -> Tensor:
    """(Q, 2), of each first box. For a bare name, 1 and the logit of its being an object; or 0."""
    if not outputs.objects:
        return boxes.new_zeros(len(boxes), 2)
    objects, logits, _ = outputs.objects
    named = (logits.amax(1) > -torch.inf).float()
    logit = logits.where(iou(boxes[:, :1], objects)[:, 0] > HIT_IOU, -torch.inf).amax(1)
    return torch.stack([named, named * logit.clamp(-LARGEST_SUPPORT, LARGEST_SUPPORT)], dim=1)


def _with_surest(
    boxes: Tensor, logits: Tensor, objects: Instances, unsure: float
) -> tuple[Tensor, Tensor]:
    """The surest object leads the candidates, level with the best if that one is unsure."""
    best = logits.amax(1, keepdim=True)
    strength, surest = objects.logits.max(1, keepdim=True)
    leads = (best.exp() < unsure) & (strength > -torch.inf)
    return (
        torch.cat([objects.boxes.gather(1, surest[..., None].expand(-1, -1, 4)), boxes], dim=1),
        torch.cat([best.where(leads, -torch.inf), logits], dim=1),
    )


def _without_overlaps(boxes: Tensor, logits: Tensor, top: int) -> Tensor:
    """The candidates that NMS keeps, padded with -1."""
    from torchvision.ops import nms

    kept = [nms(*query, HIT_IOU)[:top] for query in zip(boxes, logits, strict=True)]
    return pad_sequence(kept, batch_first=True, padding_value=-1)
