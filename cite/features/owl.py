"""The forward passes of OWL-ViT and OWLv2, on the weights that transformers saves.

Importing transformers' own classes takes ten times as long as grounding a photo.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from cite.errors import CiteError, reason

# CLIP's, for each channel.
MEAN, DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
HEADS = {"vision": 12, "text": 8}  # where a config leaves them out

Layer = Callable[[Tensor], Tensor]


def quick_gelu(inputs: Tensor) -> Tensor:
    """x * sigmoid(1.702 x), without the three temporary arrays."""
    return F.silu(inputs.mul_(1.702), inplace=True).div_(1.702)


ACTIVATIONS: dict[str, Layer] = {"quick_gelu": quick_gelu, "gelu": F.gelu}


class Owl:
    def __init__(self, folder: Path, device: torch.device) -> None:
        try:
            config = json.loads((folder / "config.json").read_bytes())
            self.family = config["model_type"]
            self.weights = {
                name.removeprefix(f"{self.family}."): weight.to(device, torch.float32)
                for path in folder.glob("model*.safetensors")
                for name, weight in load_file(path).items()
            }
            self.towers = {tower: config.get(f"{tower}_config") or {} for tower in HEADS}
            self.activations = {
                tower: ACTIVATIONS[settings.get("hidden_act", "quick_gelu")]
                for tower, settings in self.towers.items()
            }
            self.patches = self.weights["vision_model.embeddings.patch_embedding.weight"]
            self.places = {
                tower: self.weights[f"{tower}_model.embeddings.position_embedding.weight"]
                for tower in HEADS
            }
            self.classes = [self.weights[f"class_head.dense0.{p}"] for p in ("weight", "bias")]
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise CiteError(f"Cannot load the model in {folder}: {reason(error)}") from error
        self.faster: dict[str, Layer] = {}

    @property
    def cells(self) -> int:
        """Along a side. The first place is the class token's."""
        return round((len(self.places["vision"]) - 1) ** 0.5)

    @property
    def side(self) -> int:
        return self.cells * self.patches.shape[-1]

    @property
    def tokens(self) -> int:
        return len(self.places["text"])

    def speed_up(self, tower: str, kind: Callable[[Tensor, Tensor], Layer]) -> None:
        """Run the linear layers of a tower's encoder through `kind`."""
        for key, weight in list(self.weights.items()):
            if key.startswith(f"{tower}_model.encoder.") and weight.ndim == 2:
                name = key.removesuffix(".weight")
                self.faster[name] = kind(self.weights.pop(key), self.weights[f"{name}.bias"])

    def linear(self, name: str, inputs: Tensor) -> Tensor:
        if name in self.faster:
            return self.faster[name](inputs)
        return F.linear(inputs, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name: str, inputs: Tensor, tower: str = "vision") -> Tensor:
        gain, shift = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        least = self.towers[tower].get("layer_norm_eps", 1e-5)
        return F.layer_norm(inputs, gain.shape, gain, shift, least)

    def encode(self, tower: str, hidden: Tensor) -> Tensor:
        """(N, tokens, H) through the transformer layers."""
        heads = self.towers[tower].get("num_attention_heads", HEADS[tower])
        for number in range(self.towers[tower].get("num_hidden_layers", 12)):
            layer = f"{tower}_model.encoder.layers.{number}"
            inputs = self.norm(f"{layer}.layer_norm1", hidden, tower)
            query, key, value = (
                self.linear(f"{layer}.self_attn.{part}_proj", inputs)
                .unflatten(2, (heads, -1))
                .transpose(1, 2)
                for part in "qkv"
            )
            seen = F.scaled_dot_product_attention(query, key, value, is_causal=tower == "text")
            merged = seen.transpose(1, 2).flatten(2)
            hidden = hidden + self.linear(f"{layer}.self_attn.out_proj", merged)
            wide = self.linear(f"{layer}.mlp.fc1", self.norm(f"{layer}.layer_norm2", hidden, tower))
            hidden = hidden + self.linear(f"{layer}.mlp.fc2", self.activations[tower](wide))
        return hidden

    def embed_cells(self, squares: Tensor) -> Tensor:
        """(N, side, side, 3) bytes -> (N, cells x cells, H)."""
        mean, deviation = (self.patches.new_tensor(v)[:, None, None] for v in (MEAN, DEVIATION))
        pixels = (squares.permute(0, 3, 1, 2) / 255 - mean) / deviation
        cells = F.conv2d(pixels, self.patches, stride=self.patches.shape[-1]).flatten(2).mT
        whole = self.weights["vision_model.embeddings.class_embedding"].expand(len(cells), 1, -1)
        hidden = torch.cat([whole, cells], dim=1) + self.places["vision"]
        hidden = self.encode("vision", self.norm("vision_model.pre_layernorm", hidden))
        hidden = self.norm("vision_model.post_layernorm", hidden)
        return self.norm("layer_norm", hidden[:, 1:] * hidden[:, :1])

    def boxes(self, hidden: Tensor) -> Tensor:
        """Centres and sides in [0, 1], each a correction to its own cell's."""
        for number in range(2):
            hidden = F.gelu(self.linear(f"box_head.dense{number}", hidden))
        steps = torch.arange(1, self.cells + 1, device=hidden.device) / self.cells
        x, y = torch.meshgrid(steps, steps, indexing="xy")
        size = torch.full_like(x, 1 / self.cells)
        own = torch.stack([x, y, size, size], dim=2).flatten(0, 1)
        bias = (own + 1e-4).log() - (1e-4 - own).log1p()
        return (self.linear("box_head.dense2", hidden) + bias).sigmoid()

    def embed_texts(self, ids: Tensor) -> Tensor:
        """(N, tokens) -> (N, D), read at the end token, whose id is the largest."""
        words = F.embedding(ids, self.weights["text_model.embeddings.token_embedding.weight"])
        hidden = self.encode("text", words + self.places["text"][: ids.shape[1]])
        ends = hidden[torch.arange(len(ids), device=ids.device), ids.argmax(1)]
        return self.linear(
            "text_projection", self.norm("text_model.final_layer_norm", ends, "text")
        )
