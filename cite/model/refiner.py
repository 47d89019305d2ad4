"""A small convolutional network that finds a box's edges, and its class, in the photo's pixels."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cite.boxes import cell_centres
from cite.model.layers import Block

SIDE = 64  # of a crop, in pixels
CONTEXT = 1.5  # a crop's sides, in its box's
CELLS = SIDE // 4  # along a side of the finest map
WIDTH, POOLED = 64, 4
MEAN, DEVIATION = 115, 58  # of ImageNet's pixels
OWN_EDGES = (-0.5, -0.5, 0.5, 0.5)
EDGE_DEVIATION = 0.15  # of the first guess, in the box's sides
FROZEN = ("conv1", "bn1")  # their gradients would cost much, and teach little
LOGIT_GAIN, OFFSET_GAIN = 3, 0.1


class Votes(NamedTuple):
    """Each cell's vote for each edge, from the box's centre and in units of its sides."""

    places: Tensor  # (N, 4, cells)
    log_weights: Tensor  # (N, 4, cells)

    @property
    def edges(self) -> Tensor:
        return (self.log_weights.exp() * self.places).sum(2)

    @property
    def doubt(self) -> Tensor:
        """(N,): how far the votes lie from their mean. Loose boxes have scattered votes."""
        distances = (self.places - self.edges[..., None]).abs()
        return (self.log_weights.exp() * distances).sum(2).mean(1)


class Refiner(nn.Module):
    """The first two stages of a ResNet-18, under the names that timm and torchvision give them."""

    def __init__(self, outputs: int, pretrained: bool) -> None:
        from torchvision.models import resnet18

        super().__init__()
        resnet = resnet18()
        names = ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2")
        self.backbone = nn.ModuleDict({name: getattr(resnet, name) for name in names})
        for name in FROZEN if pretrained else ():
            self.backbone[name].requires_grad_(False)
        self.pretrained = pretrained
        self.fine, self.coarse = _convolution(64, 1), _convolution(128, 1)
        self.places = nn.Parameter(0.1 * torch.randn(WIDTH, CELLS // 2, CELLS // 2))
        self.mix = nn.Sequential(
            nn.ReLU(), _convolution(WIDTH, 3), nn.ReLU(), _convolution(WIDTH, 3, dilation=2)
        )
        last = nn.Conv2d(WIDTH, 8, 1)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)  # type: ignore[arg-type]
        depthwise = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
        self.vote = nn.Sequential(nn.ReLU(), depthwise, nn.ReLU(), last)
        self.describe = Block(128 * POOLED**2, outputs)

        cells = CONTEXT * (cell_centres(CELLS) - 0.5).T.repeat(2, 1)
        self.cells = nn.Buffer(cells, persistent=False)
        distances = (cells - torch.tensor(OWN_EDGES)[:, None]) / EDGE_DEVIATION
        self.first_guess = nn.Parameter(-distances.square() / 2)
        self.to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in FROZEN if self.pretrained else ():
            self.backbone[name].eval()
        return self

    def forward(self, crops: Tensor) -> tuple[Votes, Tensor]:
        """(N, 3, SIDE, SIDE) -> the edges, and a description (N, outputs)."""
        fine = crops.contiguous(memory_format=torch.channels_last)
        *early, last = self.backbone.values()
        for layer in early:
            fine = layer(fine)
        coarse = last(fine)
        seen = self.coarse(coarse) + self.places
        seen = F.interpolate(seen + self.mix(seen), scale_factor=2.0, mode="bilinear")
        logits, offsets = self.vote(self.fine(fine) + seen).float().flatten(2).chunk(2, dim=1)
        votes = Votes(
            self.cells + OFFSET_GAIN * offsets,
            (LOGIT_GAIN * logits + self.first_guess).log_softmax(2),
        )
        return votes, self.describe(F.avg_pool2d(coarse, CELLS // 2 // POOLED).flatten(1))


def _convolution(inputs: int, size: int, dilation: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, WIDTH, size, padding="same", dilation=dilation, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(WIDTH))


def cut_crops(pixels: Tensor, boxes: Tensor) -> Tensor:
    """Bytes (3, H, W), and (N, 4) in [0, 1] -> (N, 3, SIDE, SIDE). Outside the photo is grey."""
    centres, sides = _frame(boxes)
    unit = CONTEXT * (cell_centres(SIDE, boxes.device) - 0.5)
    grid = 2 * (centres[:, None, :2] + sides[:, None, :2] * unit) - 1
    centred = pixels[None].float().sub_(MEAN)
    strip = F.grid_sample(centred, grid.reshape(1, -1, SIDE, 2), align_corners=False)
    return strip.reshape(3, -1, SIDE, SIDE).transpose(0, 1) / DEVIATION


def to_boxes(edges: Tensor, cropped: Tensor) -> Tensor:
    centres, sides = _frame(cropped)
    return centres + edges * sides


def to_edges(boxes: Tensor, cropped: Tensor) -> Tensor:
    centres, sides = _frame(cropped)
    return (boxes - centres) / sides


def mirrored(edges: Tensor) -> Tensor:
    left, top, right, bottom = edges.unbind(1)
    return torch.stack([-right, top, -left, bottom], dim=1)


def _frame(boxes: Tensor) -> tuple[Tensor, Tensor]:
    near, far = boxes.chunk(2, dim=1)
    return ((near + far) / 2).repeat(1, 2), (far - near).clamp_min(2e-3).repeat(1, 2)
