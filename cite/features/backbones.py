"""Region features from a timm backbone, with one convolutional pass a photo."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from cite.boxes import extent
from cite.errors import CiteError, first_few, reason
from cite.features.base import REGION_ENCODERS, RegionEncoder
from cite.features.frozen import Frozen, freeze
from cite.features.hub import Snapshot
from cite.features.layers import Unquantised, linear
from cite.images import fit_longer_side
from cite.runtime import EncoderPrecision, choose_encoder_precision, one_pass_at_a_time
from cite.storage import read_tensors

SMALLEST_SIDE = 32  # one cell of the coarsest feature map
BOXES_AT_ONCE = 512
POOLED_SIDE = 7
POOLED_SIZE = 512 * POOLED_SIDE**2  # VGG's last map has 512 channels


@REGION_ENCODERS.register("timm")
class Backbone(RegionEncoder):
    """VGG networks give fc7, as in Fast R-CNN; any other its last map, pooled on a grid."""

    model: str = "vgg16.tv_in1k"
    revision: str | None = None
    weights: Path | None = None  # your own state dict, in place of the hub's
    tuned: Path | None = None  # written by fine-tuning
    side: int = Field(default=416, ge=SMALLEST_SIDE, le=2048)  # the photo's longer side
    grid: int = Field(default=2, ge=1, le=7)  # cells a side, for a network other than VGG
    normalise: bool = True
    precision: EncoderPrecision = "auto"

    version: ClassVar[int] = 2
    files: ClassVar[tuple[str, ...]] = ("weights", "tuned")

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {name: value for name, value in super().defaults().items() if name != "tuned"}

    def prepare(self) -> None:
        _ = self.network

    def pretrained(self) -> Snapshot | None:
        return None if self.weights or self.tuned else self.hub

    def saved_settings(self) -> dict[str, Any]:
        revision = self.hub.revision if self.pretrained() else None
        unused = set() if self.tuned else {"tuned"}
        return self.model_dump(mode="json", exclude=unused) | {"revision": revision}

    def chosen_precision(self) -> EncoderPrecision:
        return choose_encoder_precision(self.precision, self._device, self.is_vgg)

    def with_weights(self, tuned: Path) -> Backbone:
        """Their digest is in the cache's key, so no frozen feature is ever read for them."""
        changes = {"weights": None, "revision": None, "tuned": tuned}
        copy = Backbone.model_validate(self.model_dump() | changes)
        copy.use(self._runtime)
        return copy

    @property
    def is_vgg(self) -> bool:
        return self.recipe.architecture.startswith("vgg")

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
        last_map = {"features_only": True, "out_indices": (-1,)}
        options = {"num_classes": 0} if self.is_vgg else last_map
        try:
            source = {"file": str(weights), "custom_load": False}
            pretrained = not self.tuned
            with _loading_strictly(self.recipe.classifier or ()):
                model = timm.create_model(
                    self.model, pretrained, pretrained_cfg_overlay=source, **options
                )
            network = FastRcnn(model) if self.is_vgg else PooledMap(model, self.grid)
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
    def network(self) -> Callable[[Tensor, Tensor], Tensor]:
        """A photo's pixels (1, 3, H, W) and unit boxes -> their features."""
        precision = self.chosen_precision()
        if not self.is_vgg:
            dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
            pooled = self._load().requires_grad_(False).to(self._device, dtype)
            return lambda pixels, unit_boxes: pooled(pixels.to(dtype), unit_boxes)
        vgg: Any = cache(self._load)
        identity = self.identity()

        def frozen(stage: str, build: Callable[[], nn.Module], *shape: int) -> Frozen:
            named = identity | {"stage": stage}
            return freeze(build, shape, precision, self._runtime, named, attends=False)

        convolutions = frozen("convolutions", lambda: vgg().for_inference(), 1, 3, -1, -1)
        return partial(fc7, convolutions, frozen("head", lambda: vgg().head, 1, -1, POOLED_SIZE))

    @torch.inference_mode()
    def encode(self, photo: Image.Image, boxes: Tensor) -> Tensor:
        unit_boxes = (boxes / extent(photo.size, boxes)).to(self._device)
        pixels = self.pixels(photo)[None].to(self._device)
        with one_pass_at_a_time(self._device):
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
        # timm holds VGG's fully connected layers as convolutions.
        sixth, seventh = (
            linear(layer.weight.flatten(1), layer.bias).requires_grad_()
            for layer in (vgg.pre_logits.fc1, vgg.pre_logits.fc2)
        )
        self.head = nn.Sequential(sixth, nn.ReLU(), seventh, nn.ReLU())

    def for_inference(self) -> nn.Module:
        """The convolutions, with any batch norm folded in."""
        layers: list[Any] = []
        for layer in self.convolutions:
            is_norm = isinstance(layer, nn.BatchNorm2d)
            layers.append(nn.utils.fuse_conv_bn_eval(layers.pop(), layer) if is_norm else layer)
        return nn.Sequential(Unquantised(layers[0]), *layers[1:])

    def forward(self, pixels: Tensor, unit_boxes: Tensor) -> Tensor:
        return fc7(self.convolutions, self.head, pixels, unit_boxes)


def fc7(convolutions: Frozen, head: Frozen, pixels: Tensor, unit_boxes: Tensor) -> Tensor:
    from torchvision.ops import roi_pool

    feature_map = convolutions(pixels).float().contiguous()
    # RoI pooling takes the first and last cell, rounded; a cell's centre is at its index + 0.5.
    cells = _on_map(unit_boxes, feature_map) + unit_boxes.new_tensor([0, 0, -1, -1])
    pooled = (roi_pool(feature_map, [part], POOLED_SIDE) for part in cells.split(BOXES_AT_ONCE))
    return torch.cat([head(rows.flatten(1)[None])[0] for rows in pooled])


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


def _on_map(unit_boxes: Tensor, feature_map: Tensor) -> Tensor:
    return unit_boxes * extent((feature_map.shape[3], feature_map.shape[2]), unit_boxes)


@contextmanager
def _loading_strictly(classifier: str | tuple[str, ...]) -> Iterator[None]:
    """Where timm drops a classifier it checks no keys, and leaves missing layers random."""
    missing: dict[str, None] = {}

    def note(_: nn.Module, keys: Any) -> None:
        missing.update({key: None for key in keys.missing_keys if not key.startswith(classifier)})

    def watch(_: nn.Module, name: str, layer: nn.Module | None) -> None:
        if layer is not None:
            hooks.enter_context(layer.register_load_state_dict_post_hook(note))

    with ExitStack() as hooks, nn.modules.module.register_module_module_registration_hook(watch):
        yield
    if missing:
        raise CiteError(
            f"it lacks {first_few(list(missing))}. Give the layers timm's or torchvision's names"
        )
