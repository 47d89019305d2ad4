"""A phrase's candidates: its best boxes, their running unions, and the whole photo."""

from typing import NamedTuple

import torch
from torch import Tensor

from cite.boxes import area, intersection

GEOMETRY, CUES = 12, 35  # values a box
USUAL_LOGIT = -3  # of a detector's best box; inputs are centred on it


class Shortlist(NamedTuple):
    boxes: Tensor  # (Q, C, 4) in [0, 1]
    features: Tensor  # (Q, C, H)
    logits: Tensor  # (Q, C): the starting score
    cues: Tensor  # (Q, C, CUES)
    relations: Tensor  # (Q, C, C, 3)
    means: Tensor  # (C, S): each candidate as a mean of the single boxes


def pick(table: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """table[first[:, None], second], with a much cheaper backward pass."""
    flat = (first[:, None] * table.shape[1] + second).flatten()
    return table.flatten(0, 1).index_select(0, flat).unflatten(0, second.shape)


def dot_with_regions(keys: Tensor, regions: Tensor, photo_of: Tensor) -> Tensor:
    """Keys in photo order (N, D), each with its own photo's regions (photos, R, D) -> (N, R)."""
    if len(regions) == 1:
        return keys @ regions[0].T
    asked = keys.split(photo_of.bincount(minlength=len(regions)).tolist())
    return torch.cat([rows @ own.T for rows, own in zip(asked, regions.unbind(), strict=True)])


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    """(..., N, M, 3): IoU, how much of the first is in the second, and the reverse."""
    shared = intersection(first, second)
    own, other = area(first)[..., :, None] + 1e-6, area(second)[..., None, :] + 1e-6
    return torch.stack([shared / (own + other - shared), shared / own, shared / other], dim=-1)


def geometry(boxes: Tensor) -> Tensor:
    """(..., 4) in [0, 1] -> (..., GEOMETRY), each of about unit scale."""
    near, far = boxes.chunk(2, dim=-1)
    sides, off_centre = (far - near).clamp_min(1e-3), (near + far - 1).abs()
    size = sides.prod(-1, keepdim=True)
    values = [
        4 * boxes - 2,
        3 * sides - 1,
        sides.log() + 1.5,
        3 * off_centre - 1,
        4 * size - 1,
        4 * size.sqrt() - 1.5,
    ]
    return torch.cat(values, dim=-1)


def build_shortlist(
    boxes: Tensor, features: Tensor, logits: Tensor, detected: Tensor, unions: int
) -> Shortlist:
    """From each query's best boxes in order (Q, S, ...), with the head's and the detector's logits.

    Union j encloses the best j + 1 boxes: a plural phrase's target encloses several objects.
    """
    singles = boxes.shape[1]
    members = min(unions + 1, singles)
    near, far = boxes[:, None, :members].chunk(2, dim=3)
    # A mask in place of `cummin`, which ONNX lacks.
    inside = torch.ones(members, members, dtype=torch.bool, device=boxes.device).tril()[1:, :, None]
    enclosing = torch.cat([near.where(inside, 1).amin(2), far.where(inside, 0).amax(2)], dim=2)
    whole = boxes.new_tensor([0, 0, 1, 1]).expand(len(boxes), 1, 4)
    candidates = torch.cat([boxes, enclosing, whole], dim=1)

    # Each candidate as a mean of single boxes, and its weakest member: (C, S) and (C,).
    identity = torch.eye(singles, device=boxes.device)
    membership = torch.cat([identity, identity.cumsum(0)[1:members], identity.sum(0, keepdim=True)])
    counts = membership.sum(1, keepdim=True)
    means = membership / counts
    weakest = (membership * torch.arange(singles, device=boxes.device)).argmax(1)
    kinds = torch.cat(
        [counts > 1, counts.log(), (weakest[:, None] + 1).log() - 2, counts == singles], dim=1
    )

    relations = overlaps(candidates, candidates)
    with torch.no_grad():
        relative, confidence = logits - logits[:, :1], detected - detected.amax(1, keepdim=True)
        following = relative[:, (weakest + 1).clamp_max(singles - 1)]
        scores = [
            relative[:, weakest],
            relative @ means.T,
            following,
            confidence[:, weakest],
            confidence @ means.T,
            detected[:, weakest] - USUAL_LOGIT,
        ]
        # How much of the evidence each candidate matches, lies in, and covers.
        evidence = torch.stack([logits.softmax(1), detected.softmax(1), detected.sigmoid()], dim=2)
        agreement = torch.einsum("qcsr,qse->qcre", relations[:, :, :singles], evidence).flatten(2)
        votes = relations[:, :, :singles, 0].square() * evidence[:, None, :, 0] + 1e-9
        consensus = votes @ boxes / votes.sum(2, keepdim=True)
        pull = ((consensus - candidates) / sides(candidates)).clamp(-1, 1)
        cues = [
            torch.stack(scores, dim=2) / 2,
            3 * agreement.clamp_max(2),
            3 * pull,
            geometry(candidates),
            kinds.expand(len(boxes), -1, -1),
        ]
    # Below the best single box, so that the untrained head answers as the detector does.
    start = logits @ means.T - (counts[:, 0] > 1).float()
    return Shortlist(candidates, means @ features, start, torch.cat(cues, dim=2), relations, means)


def sides(boxes: Tensor) -> Tensor:
    """[width, height, width, height], kept away from zero: the unit of a box's corrections."""
    lengths = (boxes[..., 2:] - boxes[..., :2]).clamp_min(0.01)
    return torch.cat([lengths, lengths], dim=-1)
