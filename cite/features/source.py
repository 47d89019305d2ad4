"""The one interface through which features reach the rest of the framework."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self

from PIL import Image
from pydantic import PrivateAttr
from torch import Tensor

from cite.abilities import Can
from cite.errors import CiteError
from cite.features.backbones import Backbone
from cite.features.base import Encoder, Proposer, TextReader
from cite.features.dino import Dino
from cite.features.owl import Owl
from cite.phrases import Phrases
from cite.regions import Regions
from cite.registry import Registry, parse
from cite.runtime import EncoderPrecision, Runtime
from cite.tiles import SecondEncoder

type CacheKind = Literal["proposals", "regions", "phrases"]

SECOND_COPY = "second_encoder"  # in an exported folder, inside the copy of the source's model


class FeatureReader(Protocol):
    """One split of a data set that holds finished features."""

    def regions(self, photo_id: str) -> Regions: ...

    def phrases(self, texts: Sequence[str]) -> Phrases: ...


class FeatureSource(TextReader):
    """Turns photos into regions, and phrases into their features.

    A source provides the first two methods. The others go with further abilities.
    """

    can: ClassVar[Can] = Can.ENCODE_PHOTOS
    groups: ClassVar[tuple[str, ...]] = ("features",)  # the config groups that hold its settings

    _second_encoders: dict[SecondEncoder, Dino] = PrivateAttr(default_factory=dict)

    @abstractmethod
    def encode_photo(self, photo: Image.Image, photo_id: str) -> Regions:
        """At least one box, each with its features."""

    @abstractmethod
    def encode_phrases(self, phrases: Sequence[str]) -> Phrases:
        """Of canonical phrases. A row must not depend on the others."""

    @classmethod
    def from_groups(cls, name: str, config: Mapping[str, Any]) -> Self:
        (group,) = cls.groups
        return parse(cls, {**config[group], "name": name}, group)

    @property
    def parts(self) -> dict[str, Encoder]:
        """The encoders that do the work, by their config group."""
        return {self.groups[0]: self}

    def gather(self, of_parts: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        """The settings that rebuild this source, from those of its parts."""
        return of_parts[self.groups[0]]

    def cache_key(self, kind: CacheKind) -> dict[str, Any]:
        """All that decides this kind of output, apart from the input."""
        return self.identity()

    def tile_side(self) -> int:
        """The size in pixels at which it sees a photo, or 0 if tiles would show it no more."""
        return 0

    def second_encoder(self, settings: SecondEncoder) -> Dino:
        """It runs where this source does and in its precision, and is exported with it."""
        if settings not in self._second_encoders:
            precision: Any = getattr(self, "precision", "auto")
            encoder = Dino(**settings.model_dump(), precision=precision)
            encoder.use(self._runtime)
            if self._own_copy and (self._own_copy / SECOND_COPY).is_dir():
                encoder.use_copy(self._own_copy / SECOND_COPY)
            self._second_encoders[settings] = encoder
        return self._second_encoders[settings]

    def place(self, runtime: Runtime) -> Self:
        for part in self.parts.values():
            part.use(runtime)
        return self

    def set_precision(self, precision: EncoderPrecision) -> bool:
        """Before anything is encoded. Says whether any part has such a setting."""
        having = [part for part in self.parts.values() if "precision" in type(part).model_fields]
        for part in having:
            part.change("precision", precision)
        return bool(having)

    @property
    def proposer(self) -> Proposer:
        """With `Can.ENCODE_BOXES`: what finds the boxes, which are then cached by themselves."""
        raise self.unable("propose boxes apart from their features")

    def encode_boxes(self, photo: Image.Image, boxes: Tensor) -> Tensor:
        """With `Can.ENCODE_BOXES`: (N, 4) -> (N, D). A row must not depend on the others."""
        raise self.unable("encode given boxes")

    def encode_example(self, regions: Regions, overlaps: Tensor) -> Phrases:
        """A prompt for an object, from its photo's regions and each one's IoU with it."""
        raise self.unable("take an example in place of a phrase")

    def with_reader(self, reader: FeatureReader) -> FeatureSource:
        """Without `Can.ENCODE_PHOTOS`: a copy that answers from one split's files."""
        raise self.unable("read stored features")

    def look_up(self, photo_id: str) -> Regions:
        raise self.unable("read stored features")

    def backbone(self) -> Backbone:
        raise CiteError("optim.backbone_lr needs a backbone to tune: regions=vgg16 or timm.")

    def with_backbone(self, tuned: Path) -> FeatureSource:
        """A copy whose backbone has these weights."""
        raise self.unable("be fine-tuned")

    def portable(self) -> tuple[Owl, Any]:
        """Its network in plain float32 layers, which ONNX can express, and its tokenizer."""
        raise CiteError(
            "Only models of recipe=detector export to ONNX: Edge Boxes and Fisher vectors are "
            "not networks. Without --onnx, any model exports to a folder."
        )

    def unable(self, action: str) -> CiteError:
        return CiteError(f"features={self.name} cannot {action}.")


FEATURES: Registry[FeatureSource] = Registry("features")
