"""Box conventions. A box is [x0, y0, x1, y1] in pixels, with the far edge exclusive."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Box = tuple[float, float, float, float]
Size = tuple[int, int]  # width, height

HIT_IOU = 0.5


def from_inclusive(corners: Sequence[float], origin: int) -> Box:
    """Convert corners that name a box's first and last pixel, counted from `origin`."""
    x0, y0, x1, y1 = (float(value) - origin for value in corners)
    return x0, y0, x1 + 1, y1 + 1


def from_xywh(values: Sequence[float]) -> Box:
    x, y, width, height = map(float, values)
    if not math.isfinite(x + y + width + height):
        raise ValueError(f"{list(values)} is not a box")
    return x, y, x + width, y + height


def from_centres(boxes: Tensor) -> Tensor:
    """(..., 4) centres and sides, as detectors give them."""
    centres, sides = boxes.chunk(2, dim=-1)
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=-1)


def enclose(boxes: Sequence[Box]) -> Box:
    x0, y0, x1, y1 = zip(*boxes, strict=True)
    return min(x0), min(y0), max(x1), max(y1)


def extent(size: Size, like: Tensor) -> Tensor:
    """[width, height, width, height]: what turns unit coordinates into pixels."""
    return like.new_tensor([*size, *size])


def clip(boxes: Tensor, size: Size) -> Tensor:
    return boxes.clamp_min(0).minimum(extent(size, boxes))


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]).clamp_min(0) * (boxes[..., 3] - boxes[..., 1]).clamp_min(
        0
    )


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """(..., N, 4), (..., M, 4) -> (..., N, M)."""
    ax0, ay0, ax1, ay1 = first[..., :, None, :].unbind(-1)
    bx0, by0, bx1, by1 = second[..., None, :, :].unbind(-1)
    width = (ax1.minimum(bx1) - ax0.maximum(bx0)).clamp_min(0)
    return width * (ay1.minimum(by1) - ay0.maximum(by0)).clamp_min(0)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """(..., N, 4), (..., M, 4) -> (..., N, M).

    Unlike torchvision's, it gives 0 and not NaN for the empty boxes that pad a batch.
    """
    shared = intersection(first, second)
    union = area(first)[..., :, None] + area(second)[..., None, :] - shared
    return shared / union.clamp_min(1e-12)


def lies_in(boxes: Tensor, regions: Tensor) -> Tensor:
    """(..., N, 4), (..., M, 4) -> (..., N, M): whether half of it does, as COCO has it."""
    return intersection(boxes, regions) >= HIT_IOU * area(boxes)[..., None].clamp_min(1e-12)


def best_iou(boxes: Tensor, targets: Tensor) -> Tensor:
    """Each box's overlap with the nearest right answer: (Q, C, 4), (Q, T, 4) -> (Q, C)."""
    return iou(boxes, targets).amax(2)


def spatial_features(unit_boxes: Tensor, count: int) -> Tensor:
    """The paper's 5 or 8 values (or none) for boxes in [0, 1]: (N, 4) -> (N, count)."""
    if count == 5:
        return torch.cat([unit_boxes, area(unit_boxes)[:, None]], dim=1)
    if count == 8:
        near, far = (2 * unit_boxes - 1).chunk(2, dim=1)
        return torch.cat([near, far, (near + far) / 2, far - near], dim=1)
    return unit_boxes[:, :0]


def cell_centres(cells: int, device: torch.device | None = None) -> Tensor:
    """(cells * cells, 2): x and y in [0, 1] of a square grid, row by row."""
    steps = (torch.arange(cells, device=device) + 0.5) / cells
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2).flatten(0, 1)
