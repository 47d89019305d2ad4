"""Region features from a timm backbone, with one convolutional pass a photo."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from cite.boxes import extent
from cite.errors import CiteError, reason
from cite.features.base import REGION_ENCODERS, RegionEncoder
from cite.features.hub import Snapshot
from cite.features.x86 import to_int8
from cite.images import fit_longer_side
from cite.runtime import EncoderPrecision, choose_encoder_precision
from cite.storage import read_tensors

SMALLEST_SIDE = 32  # one cell of the coarsest feature map
BOXES_AT_ONCE = 512


@REGION_ENCODERS.register("timm")
class Backbone(RegionEncoder):
    """VGG networks give fc7, as in Fast R-CNN; any other its last map, pooled on a grid."""

    model: str = "vgg16.tv_in1k"
    revision: str | None = None
    weights: Path | None = None  # your own state dict, in place of the hub's
    tuned: Path | None = None  # written by fine-tuning
    side: int = Field(default=416, ge=SMALLEST_SIDE, le=2048)  # the photo's longer side
    grid: int = Field(default=2, ge=1, le=7)
    normalise: bool = True
    precision: EncoderPrecision = "auto"

    files: ClassVar[tuple[str, ...]] = ("weights", "tuned")

    def prepare(self) -> None:
        _ = self.network

    def pretrained(self) -> Snapshot | None:
        return None if self.weights or self.tuned else self.hub

    def saved_settings(self) -> dict[str, Any]:
        revision = self.hub.revision if self.pretrained() else None
        unused = set() if self.tuned else {"tuned"}
        return self.model_dump(mode="json", exclude=unused) | {"revision": revision}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"precision": self.chosen_precision}

    @property
    def chosen_precision(self) -> EncoderPrecision:
        return choose_encoder_precision(self.precision, self._device)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.chosen_precision == "bfloat16" else torch.float32

    @cached_property
    def recipe(self) -> Any:
        """timm's record of the model's hub name and input format."""
        import timm

        # A name with a prefix would make timm fetch a repository of the saved model's choosing.
        if ":" not in self.model and timm.is_model(self.model):
            try:
                return timm.get_pretrained_cfg(self.model)
            except RuntimeError:  # an unknown tag after the dot
                pass
        raise CiteError(f"regions.model={self.model}: timm has no such model.")

    @cached_property
    def hub(self) -> Snapshot:
        if not self.recipe.hf_hub_id:
            raise CiteError(f"{self.model} has no pretrained weights. Set regions.weights.")
        return self.find_model(self.recipe.hf_hub_id, self.revision)

    def _load(self) -> nn.Module:
        import timm

        weights = self.tuned or self.weights or self.hub.folder / "model.safetensors"
        is_vgg = self.recipe.architecture.startswith("vgg")
        options = {"num_classes": 0} if is_vgg else {"features_only": True, "out_indices": (-1,)}
        try:
            source = {"file": str(weights), "custom_load": False}
            pretrained = not self.tuned
            model = timm.create_model(
                self.model, pretrained, pretrained_cfg_overlay=source, **options
            )
            network = FastRcnn(model) if is_vgg else PooledMap(model, self.grid)
            if self.tuned:
                network.load_state_dict(read_tensors(self.tuned))
        except Exception as error:  # timm passes on whatever the file's loader raises
            raise CiteError(f"Cannot load {weights} into {self.model}: {reason(error)}") from error
        return network.eval()

    def trainable(self) -> nn.Module:
        """A float32 copy to fine-tune. As in Fast R-CNN, VGG's first two stages stay frozen."""
        network = self._load()
        if isinstance(network, FastRcnn):
            layers = network.convolutions
            pools = [at for at, layer in enumerate(layers) if isinstance(layer, nn.MaxPool2d)]
            layers[: pools[1]].requires_grad_(False)
        return network

    @cached_property
    def network(self) -> nn.Module:
        network = self._load().requires_grad_(False).to(self._device, self.dtype)
        if isinstance(network, FastRcnn) and self.chosen_precision == "int8":
            network.speed_up_for_x86()
        elif isinstance(network, FastRcnn):
            network.convolutions.to(memory_format=torch.channels_last)
        return network

    @torch.inference_mode()
    def encode(self, photo: Image.Image, boxes: Tensor) -> Tensor:
        unit_boxes = (boxes / extent(photo.size, boxes)).to(self._device)
        pixels = self.pixels(photo)[None].to(self._device, self.dtype)
        return finished(self.network(pixels, unit_boxes), self.normalise)

    def pixels(self, photo: Image.Image) -> Tensor:
        from torchvision.transforms.functional import normalize, to_tensor

        if self.recipe.fixed_input_size:
            small = photo.resize(self.recipe.input_size[:0:-1], Image.Resampling.BICUBIC)
        else:
            small = fit_longer_side(photo, self.side, SMALLEST_SIDE)
        return normalize(to_tensor(small), self.recipe.mean, self.recipe.std)

    def departures(self) -> list[str]:
        weights = "the user's weights" if self.weights else "its classification weights"
        weights = "fine-tuned weights" if self.tuned else weights
        found = [
            f"regions: {self.model} with {weights} at {self.side} pixels, not a PASCAL Fast R-CNN"
        ]
        return found + ["region features are L2-normalised"] * self.normalise


def finished(features: Tensor, normalise: bool) -> Tensor:
    return F.normalize(features.float()) if normalise else features.float()


class FastRcnn(nn.Module):
    """VGG with its last pooling layer replaced by RoI pooling."""

    def __init__(self, vgg: Any) -> None:
        super().__init__()
        self.convolutions = vgg.features[:-1]
        fc6, fc7 = _as_linear(vgg.pre_logits.fc1), _as_linear(vgg.pre_logits.fc2)
        self.head = nn.Sequential(fc6, nn.ReLU(), fc7, nn.ReLU())

    def speed_up_for_x86(self) -> None:
        to_int8(self.head)
        if torch.backends.nnpack.is_available():
            for place, layer in enumerate(self.convolutions):
                if isinstance(layer, nn.Conv2d):
                    self.convolutions[place] = WinogradConv(layer)
                elif isinstance(layer, nn.MaxPool2d):
                    self.convolutions[place] = HalvingMaxPool()

    def forward(self, pixels: Tensor, unit_boxes: Tensor) -> Tensor:
        from torchvision.ops import roi_pool

        feature_map = self.convolutions(pixels).float().contiguous()
        # RoI pooling takes the first and last cell, rounded; a cell's centre is at its index + 0.5.
        cells = _on_map(unit_boxes, feature_map) + unit_boxes.new_tensor([0, 0, -1, -1])
        pooled = (
            roi_pool(feature_map, [part], 7).flatten(1) for part in cells.split(BOXES_AT_ONCE)
        )
        return torch.cat([self.head(rows.to(pixels.dtype)) for rows in pooled])


class PooledMap(nn.Module):
    def __init__(self, backbone: Any, grid: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.grid = grid

    def forward(self, pixels: Tensor, unit_boxes: Tensor) -> Tensor:
        from torchvision.ops import roi_align

        feature_map = self.backbone(pixels)[-1].float()
        if getattr(self.backbone, "output_fmt", None) == "NHWC":
            feature_map = feature_map.permute(0, 3, 1, 2)
        boxes = [_on_map(unit_boxes, feature_map)]
        return roi_align(feature_map, boxes, self.grid, aligned=True).flatten(1)


class WinogradConv(nn.Module):
    """A 3 x 3 float32 convolution by NNPACK, which needs under half the multiplications."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, inputs: Tensor) -> Tensor:
        weight, bias = self.convolution.weight, self.convolution.bias
        return torch._nnpack_spatial_convolution(inputs.contiguous(), weight, bias, [1, 1])


class HalvingMaxPool(nn.Module):
    """2 x 2 max pooling without the indices, on which torch's own spends most of its time."""

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs[:, :, :-1:2].maximum(inputs[:, :, 1::2])
        return rows[..., :-1:2].maximum(rows[..., 1::2])


def _on_map(unit_boxes: Tensor, feature_map: Tensor) -> Tensor:
    return unit_boxes * extent((feature_map.shape[3], feature_map.shape[2]), unit_boxes)


def _as_linear(convolution: nn.Conv2d) -> nn.Linear:
    """timm holds VGG's fully connected layers as convolutions."""
    weight = convolution.weight.detach().flatten(1)
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight), convolution.bias  # type: ignore[assignment]
    return linear
