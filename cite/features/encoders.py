"""The paper's features: a proposer, a region encoder and a phrase encoder, each replaceable."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

from PIL import Image
from pydantic import ValidationInfo, field_validator
from torch import Tensor

from cite.abilities import Can
from cite.features.backbones import Backbone
from cite.features.base import (
    PROPOSERS,
    REGION_ENCODERS,
    TEXT_ENCODERS,
    Corpus,
    Encoder,
    Proposer,
    RegionEncoder,
    TextEncoder,
)
from cite.features.source import FEATURES, CacheKind, FeatureSource
from cite.phrases import Phrases
from cite.regions import Regions
from cite.registry import Registry, parse
from cite.storage import Tensors

REGISTRIES: dict[str, Registry[Any]] = {
    registry.group: registry for registry in (PROPOSERS, REGION_ENCODERS, TEXT_ENCODERS)
}


@FEATURES.register("encoders")
class Encoders(FeatureSource):
    name: str = "encoders"
    proposals: Proposer
    regions: RegionEncoder
    text: TextEncoder

    can: ClassVar[Can] = Can.ENCODE_PHOTOS | Can.ENCODE_BOXES
    groups: ClassVar[tuple[str, ...]] = tuple(REGISTRIES)

    @field_validator(*REGISTRIES, mode="before")
    @classmethod
    def _build(cls, part: object, info: ValidationInfo) -> object:
        return REGISTRIES[str(info.field_name)].build(part) if isinstance(part, Mapping) else part

    @classmethod
    def from_groups(cls, name: str, config: Mapping[str, Any]) -> Self:
        return parse(cls, {"name": name} | {key: config[key] for key in cls.groups & config.keys()})

    @property
    def parts(self) -> dict[str, Encoder]:
        return {group: getattr(self, group) for group in self.groups}

    def gather(self, of_parts: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        return {"name": self.name, **of_parts}

    def cache_key(self, kind: CacheKind) -> dict[str, Any]:
        return self.parts["text" if kind == "phrases" else kind].identity()

    def prepare(self) -> None:
        for part in self.parts.values():
            part.prepare()

    def departures(self) -> list[str]:
        return [line for part in self.parts.values() for line in part.departures()]

    @property
    def proposer(self) -> Proposer:
        return self.proposals

    def encode_photo(self, photo: Image.Image, photo_id: str) -> Regions:
        found = self.proposals.propose(photo, photo_id)
        return replace(found, features=self.encode_boxes(photo, found.boxes))

    def encode_boxes(self, photo: Image.Image, boxes: Tensor) -> Tensor:
        return self.regions.encode(photo, boxes)

    def encode_phrases(self, phrases: Sequence[str]) -> Phrases:
        return Phrases.of(self.text.encode_phrases(phrases))

    def canonical(self, phrase: str) -> str:
        return self.text.canonical(phrase)

    def unknown_words(self, phrase: str) -> list[str]:
        return self.text.unknown_words(phrase)

    def learns(self) -> bool:
        return self.text.learns()

    def fit(self, corpus: Corpus) -> Tensors:
        return self.text.fit(corpus)

    def load_state(self, state: Tensors) -> None:
        self.text.load_state(state)

    def backbone(self) -> Backbone:
        return self.regions if isinstance(self.regions, Backbone) else super().backbone()

    def with_backbone(self, tuned: Path) -> FeatureSource:
        return self.model_copy(update={"regions": self.backbone().with_weights(tuned)})
