"""The paper's choice of positive and negative regions for each phrase."""

import torch
from torch import Tensor

from cite.boxes import area, best_iou
from cite.model import Pairs, Queries
from cite.training.settings import Sampling

POSITIVES_OF_ABSENT = 2  # an absent phrase gets as many negatives as if it had this many


def sample_labels(queries: Queries, settings: Sampling, generator: torch.Generator) -> Tensor:
    """(Q, regions): +1 for a positive, -1 for a drawn negative, 0 for the rest.

    A photo's regions are shuffled once, and each phrase takes the first that suit it. Its
    negatives are then still a uniform draw, but the phrases share most of them, and so share
    the network's costliest layer.
    """
    boxes, counts = queries.proposals()
    real = torch.arange(boxes.shape[1]) < counts[:, None]
    overlaps = best_iou(boxes, queries.targets)

    positive = overlaps >= settings.positive_iou
    absent = area(queries.targets).amax(1, keepdim=True) == 0
    wanted = settings.negatives * (positive.sum(1, keepdim=True) + POSITIVES_OF_ABSENT * absent)
    strict = real & (overlaps < settings.negative_iou)
    enough = strict.sum(1, keepdim=True) >= wanted
    allowed = torch.where(enough, strict, real & (overlaps < settings.fallback_iou))

    draws = torch.rand(len(queries.photos), boxes.shape[1], generator=generator)
    order = draws.argsort(dim=1)[queries.photo_of]
    shuffled = allowed.gather(1, order)
    negative = torch.zeros_like(allowed).scatter(
        1, order, shuffled & (shuffled.cumsum(1) <= wanted)
    )
    return positive.float() - negative.float()


def sample_pairs(queries: Queries, settings: Sampling, generator: torch.Generator) -> Pairs:
    """Only the regions in some pair are read from the cache."""
    labels = sample_labels(queries, settings, generator)
    query, column = labels.nonzero(as_tuple=True)
    width = labels.shape[1]
    used, pair_region = (queries.photo_of[query] * width + column).unique(return_inverse=True)
    rows = (used % width).split((used // width).bincount(minlength=len(queries.photos)).tolist())
    taken = list(zip(queries.photos, rows, strict=True))
    return Pairs(
        regions=torch.cat([photo.features[chosen] for photo, chosen in taken]),
        unit_boxes=torch.cat([photo.unit_boxes[chosen] for photo, chosen in taken]),
        phrases=queries.phrases,
        texts=queries.texts,
        phrase_of=queries.phrase_of,
        pair_region=pair_region,
        pair_phrase=queries.phrase_of[query],
        labels=labels[query, column],
        pixels=[photo.pixels for photo in queries.photos if photo.pixels is not None],
        counts=[len(chosen) for chosen in rows],
    )
