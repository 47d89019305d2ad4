"""A frozen DINOv2, whose features tell fine classes apart far better than the detector's own."""

import json
import re
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from cite.errors import CiteError, reason
from cite.features.base import Encoder
from cite.features.frozen import Frozen, freeze
from cite.features.hub import Snapshot
from cite.features.layers import Tower, patch_embedding
from cite.features.resizing import stretched
from cite.runtime import EncoderPrecision, choose_encoder_precision

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
POOLED = 0.7  # of a box's sides: its corners are mostly background
AS_IN_CLIP = {
    r"^encoder\.layer\.": "encoder.layers.",
    r"attention\.attention\.(\w)\w+": r"self_attn.\1_proj",
    r"attention\.output\.dense": "self_attn.out_proj",
    r"\.norm(\d)": r".layer_norm\1",
}


class Dino(Encoder):
    name: str = "dinov2"
    model: str
    revision: str | None = None
    cells: int  # along a side
    precision: EncoderPrecision = "auto"

    def prepare(self) -> None:
        _ = self.network

    def pretrained(self) -> Snapshot:
        return self.hub

    def chosen_precision(self) -> EncoderPrecision:
        return choose_encoder_precision(self.precision, self._device)

    @cached_property
    def hub(self) -> Snapshot:
        hub = self.find_model(self.model, self.revision)
        if hub.model_type != "dinov2":
            raise CiteError(f"{self.model} is not a DINOv2.")
        return hub

    @cached_property
    def config(self) -> dict[str, Any]:
        return json.loads((self.hub.folder / "config.json").read_bytes())

    @property
    def side(self) -> int:
        return self.cells * self.config["patch_size"]

    @cached_property
    def network(self) -> Frozen:
        shape, precision = (1, self.side, self.side, 3), self.chosen_precision()
        return freeze(self.layers, shape, precision, self._runtime, self.identity())

    @torch.inference_mode()
    def describe(self, photo: Image.Image, unit_boxes: Tensor) -> Tensor:
        """(N, 4) -> (N, D)."""
        tokens = self.network(stretched(photo, self.side, self._device)[None])
        return pooled(tokens[0, 1:], unit_boxes.to(self._device))

    def layers(self) -> nn.Module:
        """(1, side, side, 3) bytes -> the class token, and each patch's."""
        try:
            weights = _as_in_clip(load_file(self.hub.folder / "model.safetensors"))
            places = weights["embeddings.position_embeddings"][0]
            cells = round((len(places) - 1) ** 0.5)
            grid = F.interpolate(places[1:].T.view(1, -1, cells, cells), self.cells, mode="bicubic")
            patch = "embeddings.patch_embeddings.projection"
            offsets = [
                places[:1] + weights["embeddings.cls_token"][0],
                grid[0].flatten(1).T + weights[f"{patch}.bias"],
            ]
            tower = Tower(weights, self.config)
            return nn.Sequential(
                *patch_embedding(weights[f"{patch}.weight"], torch.cat(offsets), MEAN, DEVIATION),
                tower.layers("encoder"),
                tower.norm("layernorm"),
            )
        except (OSError, KeyError, SafetensorError) as error:
            raise CiteError(
                f"Cannot load the model in {self.hub.folder}: {reason(error)}"
            ) from error


def _as_in_clip(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """With each block's learned scale in its last layer."""
    weights = {}
    for name, weight in saved.items():
        for pattern, replacement in AS_IN_CLIP.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = weight.float()
    for name in list(weights):
        if found := re.fullmatch(r"(.+)\.layer_scale(\d)\.lambda1", name):
            layer = f"{found[1]}.{'self_attn.out_proj' if found[2] == '1' else 'mlp.fc2'}"
            weights[f"{layer}.weight"] = weights[f"{layer}.weight"] * weights[name][:, None]
            weights[f"{layer}.bias"] = weights[f"{layer}.bias"] * weights[name]
    return weights


def pooled(tokens: Tensor, unit_boxes: Tensor) -> Tensor:
    """The mean of a square grid's tokens over each box's middle, which spans at least a cell."""
    cells = round(len(tokens) ** 0.5)
    near, far = (cells * unit_boxes[..., None]).chunk(2, dim=1)
    centres, reach = (near + far) / 2, (POOLED * (far - near) / 2).clamp_min(0.5)
    starts = torch.arange(cells, device=tokens.device)
    covered = (centres + reach).minimum(starts + 1) - (centres - reach).maximum(starts)
    across, down = F.normalize(covered.clamp_min(0), p=1, dim=2).unbind(1)
    return (down[:, :, None] * across[:, None]).flatten(1) @ tokens
