"""Loss terms."""

from torch import Tensor
from torch.nn import functional as F

from cite.boxes import HIT_IOU


def logistic_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean of log(1 + exp(-y x)) for labels of +1 and -1; 0 for no pairs."""
    return F.softplus(-labels * logits.float()).sum() / max(len(labels), 1)


def ranking_loss(logits: Tensor, overlaps: Tensor, spread: float) -> Tensor:
    """A softmax loss over each query's candidates (Q, C), for queries that have a hit among them.

    One part asks only that the probability fall on some hit. The other, weighted by `spread`,
    shares it among all hits by their IoU.
    """
    hits = overlaps >= HIT_IOU
    answerable = hits.any(1)
    log_odds = logits.float().log_softmax(1)
    any_hit = -(log_odds + (overlaps * hits + 1e-6).log()).logsumexp(1)
    each_hit = -(F.normalize(hits * overlaps**3, p=1) * log_odds.where(hits, 0)).sum(1)
    losses = (1 - spread) * any_hit + spread * each_hit
    return (losses * answerable).sum() / answerable.sum().clamp_min(1)


def box_loss(boxes: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean of 1 - generalised IoU, for (Q, C, 4) boxes with a target each."""
    from torchvision.ops import generalized_box_iou_loss

    return (generalized_box_iou_loss(boxes, targets) * weights).sum() / weights.sum().clamp_min(
        1e-6
    )


def concept_overlap(embeddings: Tensor) -> Tensor:
    """The mean squared cosine between different concepts' embeddings (N, K, M) of one row."""
    concepts = embeddings.shape[1]
    directions = F.normalize(embeddings.float() - embeddings.float().mean(0), dim=2)
    cosines = (directions @ directions.mT).triu(1)
    return cosines.square().sum((1, 2)).mean() / max(1, concepts * (concepts - 1) // 2)
