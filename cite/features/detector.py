"""A frozen OWL-ViT or OWLv2: proposals, region features and phrase features in one object."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import PrivateAttr
from torch import Tensor
from torch.nn import functional as F

from cite.boxes import clip, extent, from_centres
from cite.errors import CiteError
from cite.features.base import Proposer, TextEncoder
from cite.features.hub import Snapshot, load_pretrained
from cite.features.owl import Owl
from cite.features.x86 import Int8Linear, PackedLinear
from cite.images import fit_longer_side
from cite.regions import Regions
from cite.runtime import EncoderPrecision, Together, choose_encoder_precision, has_int8

PADDING_GREY = (128, 128, 128)
PHRASES_AT_ONCE = 128
LONGEST_PHRASE = 1000  # characters; far more than fill the tokens


class Detector(Proposer, TextEncoder):
    """Features are laid out so that the detector's own logit is a dot product:

        region (D) = [gain * hidden, gain, offset]
        phrase     = [class_weight.T @ text, class_bias @ text, 1, text]
        logit      = region @ phrase[:D]

    So one cached vector a box serves both the detector's score and the head above it.
    """

    name: str = "detector"
    model: str = "google/owlvit-base-patch32"
    revision: str | None = None
    precision: EncoderPrecision = "auto"

    _packs: bool = PrivateAttr(default=True)

    def prepare(self) -> None:
        _ = self.network, self.tokenizer, self.detect_together

    def pretrained(self) -> Snapshot:
        return self.hub

    def plain_copy(self) -> "Detector":
        """One that runs in float32 on ordinary layers alone, which ONNX can express."""
        plain = Detector(model=self.model, revision=self.revision, precision="float32")
        plain._own_copy, plain._packs = self._own_copy, False
        return plain

    def saved_settings(self) -> dict[str, Any]:
        return super().saved_settings() | {"revision": self.hub.revision}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"precision": self.chosen_precision}

    def departures(self) -> list[str]:
        return [f"proposals, regions and phrases all come from {self.model}"]

    @property
    def chosen_precision(self) -> EncoderPrecision:
        return choose_encoder_precision(self.precision, self._device)

    @cached_property
    def hub(self) -> Snapshot:
        return self.find_model(self.model, self.revision)

    @cached_property
    def network(self) -> Owl:
        if self.hub.model_type not in ("owlvit", "owlv2"):
            raise CiteError(f"detector.model={self.model} is not an OWL-ViT or OWLv2.")
        network = Owl(self.hub.folder, self._device)
        if self.chosen_precision == "int8":
            network.speed_up("vision", Int8Linear)
        if self._packs and has_int8(self._device):  # an x86 CPU with oneDNN
            network.speed_up("text", PackedLinear)
        return network

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import CLIPTokenizer

        return load_pretrained(CLIPTokenizer, self.hub.folder)

    @property
    def pads(self) -> bool:
        """Whether a photo is padded to a square, and not stretched to one."""
        return self.network.family == "owlv2"

    @cached_property
    def detect_together(self) -> Together:
        return Together(self.detect)

    @torch.inference_mode()
    def propose(self, photo: Image.Image, photo_id: str) -> Regions:
        pixels = torch.from_numpy(np.array(self._square(photo)))
        if self._device.type == "cpu":  # each core has a photo of its own
            corners, features = (part[0] for part in self.detect(pixels[None]))
        else:
            corners, features = self.detect_together(pixels.to(self._device))
        frame = (max(photo.size), max(photo.size)) if self.pads else photo.size
        boxes = clip(corners * extent(frame, corners), photo.size)
        return Regions(boxes.cpu(), features.half().cpu(), photo.size)

    def _square(self, photo: Image.Image) -> Image.Image:
        side = self.network.side
        if not self.pads:
            return photo.resize((side, side), Image.Resampling.BICUBIC)
        square = Image.new("RGB", (side, side), PADDING_GREY)
        square.paste(fit_longer_side(photo, side))
        return square

    def detect(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        """(N, side, side, 3) bytes -> boxes (N, R, 4) in [0, 1] of the square, and features."""
        network, reduced = self.network, self.chosen_precision == "bfloat16"
        with torch.autocast(self._device.type, torch.bfloat16) if reduced else nullcontext():
            hidden = network.embed_cells(squares).float()
        scale = F.elu(network.linear("class_head.logit_scale", hidden)) + 1
        shift = network.linear("class_head.logit_shift", hidden)
        length = network.linear("class_head.dense0", hidden).norm(dim=2, keepdim=True)
        gain = scale / (length + 1e-6)
        features = torch.cat([gain * hidden, gain, scale * shift], dim=2)
        return from_centres(network.boxes(hidden)), features

    def canonical(self, phrase: str) -> str:
        return super().canonical(phrase)[:LONGEST_PHRASE]

    @torch.no_grad()
    def encode_phrases(self, phrases: Sequence[str]) -> Tensor:
        """A phrase longer than the text tower takes (14 tokens) is read from its start."""
        tokens = self.tokenizer(
            list(phrases),
            truncation=True,
            max_length=self.network.tokens,
            split_special_tokens=True,
        )["input_ids"]
        # Batches of one length need no padding, which would be most of the work.
        lengths = torch.tensor([len(ids) for ids in tokens])
        batches = [
            rows
            for length in lengths.unique()
            for rows in (lengths == length).nonzero()[:, 0].split(PHRASES_AT_ONCE)
        ]
        embedded = [
            self.embed_tokens(torch.tensor([tokens[row] for row in rows], device=self._device))
            for rows in batches
        ]
        return torch.cat(embedded)[torch.cat(batches).argsort()]

    def embed_tokens(self, ids: Tensor) -> Tensor:
        texts = F.normalize(self.network.embed_texts(ids))
        weight, bias = self.network.classes
        offsets = torch.stack([texts @ bias, torch.ones_like(texts[:, 0])], dim=1)
        return torch.cat([texts @ weight, offsets, texts], dim=1)
