"""How a candidate lies to the things that a phrase mentions, and among its own kind."""

import torch
from torch import Tensor

from cite.boxes import HIT_IOU, area
from cite.model.shortlist import overlaps

LANDMARK_CUES, RIVAL_CUES = 15, 52
# Of the orderings in `rival_cues`, from the left, right, top and bottom, the largest, the nearest.
COUNTED = [0, 6, 1, 7, 9, 8]
MOST_COUNTED = 4  # rivals before a candidate: up to "fifth"


def _centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def landmark_cues(
    candidates: Tensor, landmarks: Tensor, shares: Tensor, sureness: Tensor
) -> Tensor:
    """(S, C, 4) and a token's best boxes (S, L, 4) -> (S, C, LANDMARK_CUES).

    `shares` (S, L) sum to one, best first. `sureness` is each box's own probability.
    """
    shared = overlaps(candidates, landmarks)
    same, within, holding = shared.unbind(3)
    other = (1 - same / 0.7).clamp_min(0)  # a thing is not beside itself
    holding, relative = holding * other, (shares / shares[:, :1])[:, None]
    reach = (candidates[..., 2:] - candidates[..., :2])[:, :, None] + 0.02
    reach = reach + (landmarks[..., 2:] - landmarks[..., :2])[:, None]
    offsets = _centres(candidates)[:, :, None] - _centres(landmarks)[:, None]
    close = (-10 * (offsets.abs() - reach / 2).clamp_min(0).sum(3)).exp() * other
    across, down = (4 * offsets / reach).tanh().unbind(3)
    before = (10 * (candidates[..., 3, None] - landmarks[:, None, :, 3])).tanh()
    directions = torch.stack([across, down, across * close, down * close, before * close, close], 3)
    strongest = [
        holding * sureness[:, None],
        holding.square() * relative,
        within * other * relative,
        same * sureness[:, None],
        close * relative,
    ]
    expected = torch.cat([shared, holding[..., None], directions * other[..., None]], dim=3)
    cues = [torch.stack(strongest, 2).amax(3), torch.einsum("sclr,sl->scr", expected, shares)]
    return 2 * torch.cat(cues, dim=2)


def noticed_logits(boxes: Tensor, logits: Tensor) -> Tensor:
    """(Q, B, 4), (Q, B): whether a person would count each box, which is not faint or a speck."""
    relative = logits.sigmoid() / logits.sigmoid().amax(1, keepdim=True).clamp_min(1e-12)
    sizes = area(boxes) / (area(boxes) * relative).amax(1, keepdim=True).clamp_min(1e-12)
    counted = (10 * relative - 3.5).sigmoid() * (3 * (sizes + 1e-4).log() + 6).sigmoid()
    return counted.logit(1e-3)


def rival_cues(candidates: Tensor, same: Tensor, noticed: Tensor, beliefs: Tensor) -> Tensor:
    """How many others lie left of each candidate, are larger, and so on: (Q, C, RIVAL_CUES).

    The first B candidates are single boxes, and `same` (Q, C, B) is the IoU with those. They count
    as far as they are `noticed` (Q, B), and again by the `beliefs` that they fit the phrase.
    """
    singles = same.shape[2]
    twins = (same[:, :singles] > HIT_IOU).float()  # which must count as one
    once = noticed * (twins * noticed[:, None]).amax(2) / ((twins * noticed[:, None]).sum(2) + 1e-6)
    fitting = beliefs / (twins * beliefs[:, None]).sum(2).amax(1, keepdim=True).clamp_min(1e-6)
    weights = torch.stack([once, fitting], dim=2)

    x, y = _centres(candidates).unbind(2)
    size, height = area(candidates) + 1e-4, candidates[..., 3] - candidates[..., 1] + 1e-2
    # Each is scaled so that a difference of one can just be told.
    keys = [40 * x, 25 * y, 30 * candidates[..., 3], 4 * size.log(), 8 * height.log()]
    places = torch.stack([*keys, 20 * (x - 0.5).abs()], dim=1)
    rivals = (1 - same / 0.6).clamp(0.0, 0.7) / 0.7
    earlier = (places[..., None] - places[:, :, None, :singles]).sigmoid() * rivals[:, None]
    fewer, total = earlier @ weights[:, None], rivals @ weights
    counts = torch.cat([fewer, total[:, None] - fewer], dim=1).clamp_min(0).transpose(1, 2)
    numbers = torch.arange(1, MOST_COUNTED + 1, device=counts.device)
    ordinals = (-2 * (counts[..., 0][:, :, COUNTED, None] - numbers).square()).exp()
    left, right = counts[:, :, 0], counts[:, :, 6]
    middle = (-(left - right).abs()).exp() * left.minimum(right).tanh()
    firsts = 2 * (-2.5 * counts).exp() - 1
    return torch.cat([firsts.flatten(2), 2 * ordinals.flatten(2), 2 * middle, total.log1p()], dim=2)
