"""Decide among overlapping candidates by their joint probability, not by the single likeliest."""

import torch
from torch import Tensor

from cite.boxes import HIT_IOU, iou

SHARPNESS = 1.2  # on the logits
AGREEING_IOU, NEAR_IOU, SOFTNESS = 0.55, 0.25, 0.1
DUPLICATE_PENALTY = 20.0


def vote(boxes: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """(Q, C, 4), (Q, C) -> boxes and the log probability that each is a hit, if any is.

    Each box moves to the probability-weighted mean of those that it agrees with, and is then
    scored by all the probability that agrees with it. Only a cluster's best keeps its score.
    """
    probabilities = (SHARPNESS * logits).softmax(1)[:, None]

    def support(candidates: Tensor) -> Tensor:
        overlaps = iou(candidates, boxes)
        agreement = torch.sigmoid((overlaps - AGREEING_IOU) / SOFTNESS)
        # Without the cut-off, every unlikely candidate would drift to the favourite.
        return agreement * (overlaps > NEAR_IOU) * probabilities

    weights = support(boxes) + 1e-20 * torch.eye(boxes.shape[1], device=boxes.device)
    moved = weights / weights.sum(2, keepdim=True) @ boxes
    scores = support(moved).sum(2).clamp_min(1e-20).log()
    outscored = (iou(moved, moved) > HIT_IOU) & (scores[:, :, None] < scores[:, None])
    return moved, scores - DUPLICATE_PENALTY * outscored.any(2)
