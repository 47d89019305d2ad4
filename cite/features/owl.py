"""The forward passes of OWL-ViT and OWLv2, on the weights that transformers saves.

Importing transformers' own classes takes many times as long as grounding a photo.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cite.boxes import from_centres
from cite.errors import CiteError, reason
from cite.features.frozen import Frozen
from cite.features.hub import read_weights
from cite.features.layers import Branches, Chain, TimesFirst, Tower, patch_embedding
from cite.phrases import Phrases

# CLIP's, for each channel.
MEAN, DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
HEADS = {"vision": 12, "text": 8}  # where a config leaves them out
UNSEEN = -1e4  # added to attention's logits
NEAR_BEST = 0.8  # of the best IoU with an example

# Given a stage's name, its layers and its input's shape, makes the function that runs it.
type Freezer = Callable[[str, Callable[[], nn.Module], Sequence[int]], Frozen]


def in_plain_torch(stage: str, build: Callable[[], nn.Module], shape: Sequence[int]) -> Frozen:
    return build()


class Stages(NamedTuple):
    vision: Frozen
    heads: Frozen
    text: Frozen


class Owl:
    """The class head is split so that its logit is a region's features times a phrase's key:

    features = [gain * hidden, gain, offset]
    key      = [class_weight.T @ text, class_bias @ text, 1]
    """

    def __init__(
        self, folder: Path, device: torch.device, freeze: Freezer = in_plain_torch
    ) -> None:
        try:
            config = json.loads((folder / "config.json").read_bytes())
            self.family = config["model_type"]
            self.weights = {
                name.removeprefix(f"{self.family}."): weight
                for name, weight in read_weights(folder).items()
            }
            self.vision, self.text = (
                Tower(
                    self.weights,
                    {"num_attention_heads": heads} | (config.get(f"{tower}_config") or {}),
                    masked=tower == "text",
                )
                for tower, heads in HEADS.items()
            )
            self.kernels = self.weights["vision_model.embeddings.patch_embedding.weight"].float()
            self.places = self.weights["vision_model.embeddings.position_embedding.weight"].float()
            self.words, self.word_places, self.class_weight, self.class_bias = (
                self.weights[name].to(device, torch.float32)
                for name in (
                    "text_model.embeddings.token_embedding.weight",
                    "text_model.embeddings.position_embedding.weight",
                    "class_head.dense0.weight",
                    "class_head.dense0.bias",
                )
            )
            self.box_bias = self._box_bias().to(device)
            self.stages = Stages(
                freeze("vision", self._vision_layers, (1, self.side, self.side, 3)),
                freeze("heads", self._head_layers, (1, *self.places.shape)),
                freeze("text", self._text_layers, (-1, -1, self.words.shape[1])),
            )
        except KeyError as error:
            raise CiteError(f"The model in {folder} is no detector: it lacks {error}.") from error
        except (OSError, ValueError) as error:
            raise CiteError(f"Cannot load the model in {folder}: {reason(error)}") from error

    @property
    def cells(self) -> int:
        """Along a side. The first place is the class token's."""
        return round((len(self.places) - 1) ** 0.5)

    @property
    def side(self) -> int:
        return self.cells * self.kernels.shape[-1]

    @property
    def pads(self) -> bool:
        """Whether a photo is padded to a square, and not stretched to one."""
        return self.family == "owlv2"

    @property
    def tokens(self) -> int:
        return len(self.word_places)

    def detect(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        """(N, side, side, 3) bytes -> boxes (N, R, 4) in [0, 1] of the square, and features."""
        # Any torch in between would leave its threads spinning on the cores that these need.
        hidden, moves, classes, scale, shift = self.stages.heads(self.stages.vision(squares))
        scale = F.elu(scale) + 1
        gain = scale / (classes.norm(dim=2, keepdim=True) + 1e-6)
        features = torch.cat([gain * hidden, gain, scale * shift], dim=2)
        return from_centres((moves + self.box_bias).sigmoid()), features

    def embed_tokens(self, ids: Tensor) -> Phrases:
        """(N, tokens), read at the end token, whose id is the largest. Padding has no effect."""
        places = torch.arange(ids.shape[1], device=ids.device)
        states = self._states(ids, places, places[:, None] >= places)
        rows = torch.arange(ids.shape[0], device=ids.device)  # `len` would fix it in an export
        return self._phrases(states[rows, ids.argmax(1)])

    def embed_texts(self, texts: Sequence[Sequence[int]]) -> Phrases:
        """The same for lists of ids, in about half the work.

        A token sees only those before it, so texts that start alike share those tokens.
        """
        rows: dict[tuple[int, ...], int] = {}  # by a token and all before it
        paths = [
            [rows.setdefault(tuple(ids[:end]), len(rows)) for end in range(1, len(ids) + 1)]
            for ids in texts
        ]
        seen = np.zeros((len(rows), len(rows)), bool)
        for path in paths:
            seen[np.ix_(path, path)] = np.tri(len(path))
        ids, places, mask = (
            torch.as_tensor(values, device=self.words.device)
            for values in ([[start[-1] for start in rows]], seen.sum(1) - 1, seen)
        )
        ends = [path[np.argmax(text)] for path, text in zip(paths, texts, strict=True)]
        return self._phrases(self._states(ids, places, mask)[0, ends])

    def _states(self, ids: Tensor, places: Tensor, seen: Tensor) -> Tensor:
        """(N, T), (T,) and which tokens each one sees (T, T) -> (N, T, E), of length one."""
        tokens = F.embedding(ids, self.words) + self.word_places[places]
        return F.normalize(self.stages.text(tokens, (UNSEEN * ~seen)[None, None]), dim=2)

    def embed_region(self, features: Tensor, overlaps: Tensor) -> Phrases:
        """Of the regions on an object, the one least like the rest stands for it, as in OWL-ViT."""
        hidden, gain = features[:, :-2], features[:, -2:-1]
        classes = F.normalize(hidden @ self.class_weight.T + gain * self.class_bias)
        usual = classes.mean(0)
        on_object = overlaps >= NEAR_BEST * overlaps.max()
        chosen = (classes @ usual).where(on_object, torch.inf).argmin()
        return self._phrases(F.normalize(classes[chosen, None] - usual))

    def _phrases(self, texts: Tensor) -> Phrases:
        offsets = torch.stack([texts @ self.class_bias, torch.ones_like(texts[:, 0])], dim=1)
        return Phrases.of(texts, keys=torch.cat([texts @ self.class_weight, offsets], dim=1))

    def _vision_layers(self) -> nn.Module:
        whole = self.weights["vision_model.embeddings.class_embedding"].float()
        offsets = torch.cat([whole + self.places[:1], self.places[1:]])
        return nn.Sequential(
            *patch_embedding(self.kernels, offsets, MEAN, DEVIATION),
            self.vision.norm("vision_model.pre_layernorm"),
            self.vision.layers("vision_model.encoder"),
            self.vision.norm("vision_model.post_layernorm"),
        )

    def _head_layers(self) -> nn.Module:
        first, second, third = (self.vision.linear(f"box_head.dense{n}") for n in range(3))
        classes = ("dense0", "logit_scale", "logit_shift")
        heads = [
            nn.Identity(),
            nn.Sequential(first, nn.GELU(), second, nn.GELU(), third),
            *(self.vision.linear(f"class_head.{name}") for name in classes),
        ]
        return nn.Sequential(TimesFirst(), self.vision.norm("layer_norm"), Branches(heads))

    def _text_layers(self) -> nn.Module:
        return Chain(
            self.text.layers("text_model.encoder"),
            self.text.norm("text_model.final_layer_norm"),
            self.text.linear("text_projection"),
        )

    def _box_bias(self) -> Tensor:
        """A box's centre and sides are corrections to its own cell's."""
        steps = torch.arange(1, self.cells + 1) / self.cells
        x, y = torch.meshgrid(steps, steps, indexing="xy")
        size = torch.full_like(x, 1 / self.cells)
        own = torch.stack([x, y, size, size], dim=2).flatten(0, 1)
        return (own + 1e-4).log() - (1e-4 - own).log1p()
