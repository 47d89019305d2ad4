"""The annotations in the CITE authors' feature files, which hold no photos."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from cite.boxes import from_inclusive
from cite.datasets.base import DATASETS, SPLITS, Dataset, Phrase, Sample
from cite.errors import CiteError, reason


@DATASETS.register("hdf5")
class Hdf5(Dataset):
    normalise: bool = True  # L2-normalise the visual part of each region's features

    def path(self, split: str) -> Path:
        return self.root / f"{split}_imfeats.h5"

    def sources(self) -> list[Path]:
        paths = [self.path(split) for split in SPLITS if self.path(split).exists()]
        if not paths:
            raise self.wrong_root("has no feature files", "train_, val_ and test_imfeats.h5")
        return paths

    def read(self) -> Iterator[tuple[str, Sample]]:
        for path in self.sources():
            phrases: dict[str, list[Phrase]] = defaultdict(list)
            with explaining(path), h5py.File(path) as file:
                for photo, phrase, pair in zip(*read_strings(file["pairs"]), strict=True):
                    box = from_inclusive(
                        file[f"{photo}_{phrase}_{pair}"][()].ravel()[-4:], origin=1
                    )
                    phrases[photo].append(Phrase(phrase_text(phrase), [box]))
            split = path.name.removesuffix("_imfeats.h5")
            yield from ((split, Sample(photo, "", None, found)) for photo, found in phrases.items())


def read_strings(strings: h5py.Dataset) -> list:
    return strings.asstr("utf-8")[()].tolist()


def phrase_text(stored: str) -> str:
    return stored.replace("+", " ")


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise CiteError(
            f"{path} is damaged or not in the authors' layout: {reason(error)}."
        ) from error
