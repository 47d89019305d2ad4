"""The layers of frozen encoders, on weights that transformers saved. `graphs` can compile them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class QuickGelu(nn.Module):
    SLOPE = 1.702

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * (self.SLOPE * inputs).sigmoid()


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "quick_gelu": QuickGelu,
    "gelu": nn.GELU,
    "gelu_pytorch_tanh": lambda: nn.GELU("tanh"),
}


class Chain(nn.Sequential):
    """Hands the mask, which is added to attention's logits, to the layers that take one."""

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        for layer in self:
            inputs = layer(inputs, mask) if isinstance(layer, Chain | Attention) else layer(inputs)
        return inputs


class Residual(Chain):
    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return inputs + super().forward(inputs, mask)


class Unquantised(nn.Sequential):
    """Layers that never run in 8 bits."""


class Branches(nn.ModuleList):
    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(branch(inputs) for branch in self)


class Offset(nn.Module):
    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = nn.Buffer(values)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.values


class Patches(nn.Module):
    """(N, side, side, 3) bytes -> a row for each patch, centred, after a row of zeros."""

    MID_GREY = 128

    def __init__(self, cells: int, side: int) -> None:
        super().__init__()
        self.grid = [-1, cells, side, cells, 3 * side]
        self.rows = [-1, cells * cells, 3 * side * side]

    def forward(self, squares: Tensor) -> Tensor:
        patches = squares.reshape(self.grid).transpose(2, 3).reshape(self.rows)
        return F.pad(patches.float() - self.MID_GREY, (0, 0, 1, 0))


class TimesFirst(nn.Module):
    """Each patch's token times the class token, which comes first."""

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 1:] * tokens[:, :1]


class Attention(nn.Module):
    def __init__(self, projections: list[nn.Linear], heads: int, masked: bool) -> None:
        super().__init__()
        self.projections = Branches(projections)  # the query's, the key's and the value's
        self.heads = heads
        self.masked = masked

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.projections(inputs)
        )
        seen = F.scaled_dot_product_attention(query, key, value, mask)
        return seen.transpose(1, 2).flatten(2)


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """A frozen layer that shares these weights, which may be memory-mapped."""
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    return _holding(layer, weight, bias)


def patch_embedding(
    kernels: Tensor, offsets: Tensor, mean: Sequence[float], deviation: Sequence[float]
) -> list[nn.Module]:
    """Bytes -> tokens. `offsets` has a row for the class token, and then for each patch.

    The pixels' normalisation goes into the weights.
    """
    kernels = kernels.permute(0, 2, 3, 1) / torch.tensor(deviation)
    of_grey = (kernels * (Patches.MID_GREY / 255 - torch.tensor(mean))).sum((1, 2, 3))
    return [
        Patches(round((len(offsets) - 1) ** 0.5), kernels.shape[1]),
        Unquantised(linear(kernels.flatten(1) / 255)),
        Offset(torch.cat([offsets[:1], of_grey + offsets[1:]])),
    ]


def _holding[Layer: nn.Module](layer: Layer, weight: Tensor, bias: Tensor | None) -> Layer:
    layer.weight = nn.Parameter(weight.detach().float(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().float(), requires_grad=False)
    return layer


@dataclass
class Tower:
    """Reads layers out of a state dict."""

    weights: Mapping[str, Tensor]
    config: Mapping[str, Any]  # transformers' names; what is left out has OWL-ViT's value
    masked: bool = False

    def linear(self, name: str) -> nn.Linear:
        return linear(self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name: str) -> nn.LayerNorm:
        gain, shift = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        layer = nn.LayerNorm(len(gain), self.config.get("layer_norm_eps", 1e-5), device="meta")
        return _holding(layer, gain, shift)

    def layers(self, name: str) -> Chain:
        """(N, tokens, H) -> the same."""
        blocks = []
        for number in range(self.config.get("num_hidden_layers", 12)):
            layer = f"{name}.layers.{number}"
            projections = [self.linear(f"{layer}.self_attn.{part}_proj") for part in "qkv"]
            blocks += [
                Residual(
                    self.norm(f"{layer}.layer_norm1"),
                    Attention(projections, self.config["num_attention_heads"], self.masked),
                    self.linear(f"{layer}.self_attn.out_proj"),
                ),
                Residual(
                    self.norm(f"{layer}.layer_norm2"),
                    self.linear(f"{layer}.mlp.fc1"),
                    ACTIVATIONS[self.config.get("hidden_act", "quick_gelu")](),
                    self.linear(f"{layer}.mlp.fc2"),
                ),
            ]
        return Chain(*blocks)
