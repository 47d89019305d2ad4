"""The annotations in the CITE authors' feature files, which hold no photos."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from cite.boxes import Box, from_inclusive
from cite.datasets.base import DATASETS, SPLITS, Dataset, Phrase, Sample
from cite.datasets.flickr30k import LAYOUT, Flickr30k
from cite.datasets.hdf5_features import (
    Hdf5Features,
    explaining,
    open_file,
    phrase_text,
    read_strings,
)
from cite.errors import CiteError
from cite.words import split_words


@DATASETS.register("hdf5")
class Hdf5(Dataset):
    normalise: bool = True  # L2-normalise the visual part of each region's features
    entities: Path | None = None  # the Flickr30K Entities annotations, for the categories

    has_photos: ClassVar[bool] = False
    splits_with_answers: ClassVar[tuple[str, ...]] = ("train",)

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return any(cls(root=root).path(split).is_file() for split in SPLITS) or _is_later(root)

    def feature_reader(self, split: str) -> Hdf5Features:
        return Hdf5Features(self.path(split), self.normalise)

    def path(self, split: str) -> Path:
        return self.root / f"{split}_imfeats.h5"

    def sources(self) -> list[Path]:
        return [*self._feature_files(), *(self._annotations.sources() if self.entities else ())]

    @property
    def _annotations(self) -> Flickr30k:
        assert self.entities
        if not (self.entities.expanduser() / "Sentences").is_dir():
            raise CiteError(f"dataset.entities={self.entities} must be a folder with {LAYOUT}.")
        return Flickr30k(root=self.entities)

    def _feature_files(self) -> list[Path]:
        paths = [self.path(split) for split in SPLITS if self.path(split).exists()]
        if not paths and _is_later(self.root):
            raise CiteError(
                f"{self.root} has files of the authors' later phrase detection, which hold no "
                "phrase features. Use the *_imfeats.h5 files that the README of their commit "
                "aa4853f links, or train from photos."
            )
        if not paths:
            raise self.wrong_root("has no feature files", "train_, val_ and test_imfeats.h5")
        return paths

    def read(self) -> Iterator[tuple[str, Sample]]:
        annotated = self._annotations.read() if self.entities else ()
        mentions = {sample.id: sample.phrases for _, sample in annotated}
        for path in self._feature_files():
            phrases: dict[str, list[Phrase]] = defaultdict(list)
            with explaining(path), open_file(path) as file:
                for photo, phrase, pair in zip(*read_strings(file["pairs"]), strict=True):
                    box = from_inclusive(
                        file[f"{photo}_{phrase}_{pair}"][()].ravel()[-4:], origin=1
                    )
                    text = phrase_text(phrase)
                    categories = find_categories(text, box, mentions.get(photo, ()))
                    if self.entities and not categories:
                        self.note("phrases that dataset.entities lacks, left without a category")
                    phrases[photo].append(Phrase(text, [box], categories))
            split = path.name.removesuffix("_imfeats.h5")
            yield from ((split, Sample(photo, "", None, found)) for photo, found in phrases.items())


def _is_later(root: Path) -> bool:
    return any((root / f"{split}_features.h5").is_file() for split in SPLITS)


def find_categories(text: str, box: Box, mentions: Sequence[Phrase]) -> Sequence[str]:
    """Those of the mention with this box and the most of these words: the files drop stop words."""
    words = set(split_words(text))
    same_box = [mention for mention in mentions if math.dist(mention.targets[0], box) <= 2]

    def agreement(mention: Phrase) -> tuple[int, int]:
        own = set(split_words(mention.text))
        return len(words & own), -len(own)

    return max(same_box, key=agreement).categories if same_box else ()
