"""What a proposer, a region encoder and a phrase encoder must provide."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from PIL import Image
from pydantic import PrivateAttr
from torch import Tensor

from cite.errors import CiteError
from cite.features.hub import Snapshot, snapshot
from cite.regions import Regions
from cite.registry import Component, Registry, parse
from cite.runtime import EncoderPrecision, Runtime
from cite.storage import Tensors, file_digest
from cite.words import normalise


class Encoder(Component):
    version: ClassVar[int] = 1  # raise it when a change to the code changes the output
    files: ClassVar[tuple[str, ...]] = ()  # settings that name a file; a saved model gets a copy
    stands_alone: ClassVar[bool] = True  # whether a saved copy needs no other file of the user's

    _runtime: Runtime = PrivateAttr(default=Runtime())
    _own_copy: Path | None = PrivateAttr(default=None)  # of its hub model, in an exported folder

    @property
    def _device(self) -> torch.device:
        return self._runtime.device

    def use(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def change(self, setting: str, value: object) -> None:
        """Replace one setting of a saved encoder, before it has encoded anything."""
        changed = parse(type(self), self.model_dump() | {setting: value})
        setattr(self, setting, getattr(changed, setting))

    def chosen_precision(self) -> EncoderPrecision | None:
        """What its `precision` setting comes to on this hardware, if it has one."""
        return None

    def as_earlier(self) -> None:
        """Encode as releases up to 0.6 did, for their models and unfinished runs."""

    def use_copy(self, folder: Path) -> None:
        self._own_copy = folder

    def find_model(self, model: str, revision: str | None, or_pickled: bool = False) -> Snapshot:
        if self._own_copy:
            return Snapshot(self._own_copy, revision or "")
        return snapshot(model, revision, or_pickled=or_pickled)

    def pretrained(self) -> Snapshot | None:
        """The hub model that it needs in order to encode, if any. An export copies it."""
        return None

    def prepare(self) -> None:
        """Load whatever is needed. Called before several threads start to encode."""

    def saved_settings(self) -> dict[str, Any]:
        """The settings that rebuild this encoder, with hub revisions pinned."""
        return self.model_dump(mode="json")

    def identity(self) -> dict[str, Any]:
        """All that decides the output, apart from the input: the cache's key."""
        identity = self.saved_settings() | {"version": self.version}
        if precision := self.chosen_precision():
            identity["precision"] = precision
        for setting in self.files:
            if path := getattr(self, setting):
                identity[setting] = digest_of_given_file(path, setting)
        if self._own_copy:  # which may be anybody's, whatever revision it names
            identity["copy"] = snapshot(str(self._own_copy), None, or_pickled=True).revision
        if not type(self).__module__.startswith("cite."):
            identity["source"] = self.source_digest()
        return identity

    def departures(self) -> list[str]:
        """How these features differ from the paper's."""
        return [f"{self.name} features, which the paper does not use"]


class Proposer(Encoder):
    # Whether it has a setting `count`, and a smaller one gives the first boxes of a larger.
    nested: ClassVar[bool] = False

    @abstractmethod
    def propose(self, photo: Image.Image, photo_id: str) -> Regions:
        """At least one box, best first."""

    def other_input(self, photo_id: str) -> str:
        """A digest of what the proposals depend on besides the pixels."""
        return ""


class RegionEncoder(Encoder):
    @abstractmethod
    def encode(self, photo: Image.Image, boxes: Tensor) -> Tensor:
        """(N, 4) -> (N, D). A row must not depend on the other boxes."""


class Corpus(NamedTuple):
    """A seeded sample of the train split's text."""

    phrases: list[str]  # distinct, in canonical form, shuffled
    sentences: list[str]


class TextReader(Encoder):
    def canonical(self, phrase: str) -> str:
        """The form of a phrase that is encoded. Phrases of one form share their features."""
        return normalise(phrase)

    def learns(self) -> bool:
        return type(self).fit is not TextReader.fit

    def fit(self, corpus: Corpus) -> Tensors:
        """Learn from the training text, and return the state for `load_state`."""
        return {}

    def load_state(self, state: Tensors) -> None:
        """Take on a state from `fit`."""

    def unknown_words(self, phrase: str) -> list[str]:
        """The words of a canonical phrase that add nothing to its features."""
        return []


class TextEncoder(TextReader):
    @abstractmethod
    def encode_phrases(self, phrases: Sequence[str]) -> Tensor:
        """Canonical phrases -> (N, D)."""


def boxes_only(boxes: Tensor, photo: Image.Image) -> Regions:
    """Proposals without features. With no box at all, the whole photo stands in."""
    if not len(boxes):
        boxes = torch.tensor([[0, 0, *photo.size]])
    return Regions(boxes.float(), torch.empty(len(boxes), 0, dtype=torch.half), photo.size)


def digest_of_given_file(path: Path, setting: str) -> str:
    try:
        return file_digest(path)
    except OSError as error:
        raise CiteError(f"Cannot read {setting}={path}: {error.strerror}.") from error


PROPOSERS: Registry[Proposer] = Registry("proposals")
REGION_ENCODERS: Registry[RegionEncoder] = Registry("regions")
TEXT_ENCODERS: Registry[TextEncoder] = Registry("text")
