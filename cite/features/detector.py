"""A frozen OWL-ViT or OWLv2, which supplies boxes, their features and phrases' features."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import batched
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor, nn

from cite.abilities import Can
from cite.boxes import clip, extent
from cite.errors import CiteError
from cite.features.clip_tokens import load_tokenizer
from cite.features.frozen import Frozen, freeze
from cite.features.hub import Snapshot
from cite.features.owl import Owl
from cite.features.resizing import stretched
from cite.features.source import FEATURES, CacheKind, FeatureSource
from cite.images import fit_longer_side
from cite.phrases import Phrases
from cite.regions import Regions
from cite.runtime import EncoderPrecision, Together, choose_encoder_precision

FAMILIES = ("owlvit", "owlv2")
EARLIER_PADDING = 128  # up to 0.6
PHRASES_AT_ONCE = 64
LONGEST_PHRASE = 10_000  # characters


@FEATURES.register("detector")
class Detector(FeatureSource):
    name: str = "detector"
    model: str = "google/owlvit-base-patch32"  # on the hub, or a folder
    revision: str | None = None
    precision: EncoderPrecision = "auto"
    padding: int = Field(default=0, ge=0, le=255)  # the grey that makes OWLv2's photos square

    version: ClassVar[int] = 2
    can: ClassVar[Can] = Can.ENCODE_PHOTOS | Can.SCORE_REGIONS
    groups: ClassVar[tuple[str, ...]] = ("detector",)

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {name: value for name, value in super().defaults().items() if name != "padding"}

    def as_earlier(self) -> None:
        self.padding = EARLIER_PADDING

    def prepare(self) -> None:
        _ = self.network, self.tokenizer, self.detect_together

    def pretrained(self) -> Snapshot:
        return self.hub

    def portable(self) -> tuple[Owl, Any]:
        plain = Owl(self.hub.folder, torch.device("cpu"))
        return plain, load_tokenizer(self.hub.folder, plain.tokens)

    def saved_settings(self) -> dict[str, Any]:
        unused = set() if self.hub.model_type == "owlv2" else {"padding"}
        return self.model_dump(mode="json", exclude=unused) | {"revision": self.hub.revision}

    def cache_key(self, kind: CacheKind) -> dict[str, Any]:
        return self.identity() | (
            {"precision": self._precision_of("text")} if kind == "phrases" else {}
        )

    def departures(self) -> list[str]:
        return [f"proposals, regions and phrases all come from {self.model}"]

    def sizes(self) -> tuple[int, int, int]:
        """The numbers of values of a region, and of a phrase's embedding and key."""
        embedding, hidden = Owl(self.hub.folder, self._device).class_weight.shape
        return hidden + 2, embedding, hidden + 2

    def tile_side(self) -> int:
        return self.network.side

    def chosen_precision(self) -> EncoderPrecision:
        return choose_encoder_precision(self.precision, self._device)

    def _precision_of(self, stage: str) -> EncoderPrecision:
        """Only the photo's tower runs in 8 bits. The heads place the boxes, in float32."""
        chosen = self.chosen_precision()
        if stage == "text" and chosen != "float32" and self._device.type == "cpu":
            return choose_encoder_precision("bfloat16", self._device)
        return chosen if stage == "vision" else "float32"

    @cached_property
    def hub(self) -> Snapshot:
        hub = self.find_model(self.model, self.revision, or_pickled=True)
        if hub.model_type not in FAMILIES:
            raise CiteError(f"detector.model={self.model} is not an OWL-ViT or OWLv2.")
        return hub

    @cached_property
    def network(self) -> Owl:
        def frozen(stage: str, build: Callable[[], nn.Module], shape: Sequence[int]) -> Frozen:
            precision = self._precision_of(stage)
            return freeze(build, shape, precision, self._runtime, identity | {"stage": stage})

        identity = self.identity()
        return Owl(self.hub.folder, self._device, frozen)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.hub.folder, self.network.tokens)

    @cached_property
    def detect_together(self) -> Together:
        return Together(self.network.detect)

    @torch.inference_mode()
    def encode_photo(self, photo: Image.Image, photo_id: str) -> Regions:
        pixels = self._square(photo)
        if self._device.type == "cpu":  # one photo already fills the cores
            corners, features = (part[0] for part in self.network.detect(pixels[None]))
        else:
            corners, features = self.detect_together(pixels)
        frame = (max(photo.size), max(photo.size)) if self.network.pads else photo.size
        return Regions(clip(corners * extent(frame, corners), photo.size), features, photo.size)

    def _square(self, photo: Image.Image) -> Tensor:
        """(side, side, 3) bytes."""
        side = self.network.side
        if not self.network.pads:
            return stretched(photo, side, self._device)
        square = Image.new("RGB", (side, side), (self.padding,) * 3)
        square.paste(fit_longer_side(photo, side))
        return torch.from_numpy(np.array(square)).to(self._device)

    @torch.no_grad()
    def encode_example(self, regions: Regions, overlaps: Tensor) -> Phrases:
        return self.network.embed_region(regions.features, overlaps)

    def canonical(self, phrase: str) -> str:
        return super().canonical(phrase)[:LONGEST_PHRASE]

    def unknown_words(self, phrase: str) -> list[str]:
        """Those beyond the text tower's last token."""
        tokens = self.tokenizer.encode(phrase)
        return phrase[tokens.offsets[-2][1] :].split() if tokens.overflowing else []

    @torch.no_grad()
    def encode_phrases(self, phrases: Sequence[str]) -> Phrases:
        """A phrase longer than the text tower takes (14 tokens) is read from its start."""
        tokens = [self.tokenizer.encode(phrase).ids for phrase in phrases]
        order = sorted(range(len(tokens)), key=tokens.__getitem__)  # those that start alike meet
        embedded = [
            self.network.embed_texts([tokens[row] for row in rows])
            for rows in batched(order, PHRASES_AT_ONCE, strict=False)
        ]
        return Phrases.concatenate(embedded)[torch.tensor(order).argsort()]
