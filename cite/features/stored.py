"""Features that a data set's own files hold, such as the CITE authors'."""

from collections.abc import Sequence
from typing import ClassVar

from PIL import Image
from pydantic import PrivateAttr

from cite.abilities import Can
from cite.features.source import FEATURES, FeatureReader, FeatureSource
from cite.phrases import Phrases
from cite.regions import Regions

UNKNOWN = "unk"  # the authors' phrase with no known word


@FEATURES.register("stored")
class StoredFeatures(FeatureSource):
    name: str = "stored"

    can: ClassVar[Can] = Can.NOTHING

    _reader: FeatureReader = PrivateAttr()

    def with_reader(self, reader: FeatureReader) -> FeatureSource:
        reading = self.model_copy()
        reading._reader = reader
        return reading

    def look_up(self, photo_id: str) -> Regions:
        return self._reader.regions(photo_id)

    def encode_photo(self, photo: Image.Image, photo_id: str) -> Regions:
        raise self.unable("encode a photo")

    def encode_phrases(self, phrases: Sequence[str]) -> Phrases:
        return self._reader.phrases(phrases)

    def canonical(self, phrase: str) -> str:
        return phrase

    def unknown_words(self, phrase: str) -> list[str]:
        return [phrase] if phrase == UNKNOWN else []

    def departures(self) -> list[str]:
        return []
