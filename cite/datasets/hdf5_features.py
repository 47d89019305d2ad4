"""Region and phrase features from the CITE authors' files."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from cite.errors import CiteError, import_extra, reason
from cite.phrases import Phrases
from cite.regions import Regions

VISUAL_SIZE = 4096


class Hdf5Features:
    def __init__(self, path: Path, normalise: bool) -> None:
        self.path = path
        self.normalise = normalise
        self.handles: dict[int, Any] = {}
        with explaining(path):
            texts = read_strings(self.file["phrases"])
        self.rows = {phrase_text(text): row for row, text in enumerate(texts)}

    @property
    def file(self) -> Any:
        # A handle cannot be shared with a data loader's forked workers.
        if os.getpid() not in self.handles:
            self.handles[os.getpid()] = open_file(self.path)
        return self.handles[os.getpid()]

    def regions(self, photo_id: str) -> Regions:
        """The files give no photo's size, so the boxes' extent stands for it."""
        with explaining(self.path):
            rows = torch.from_numpy(self.file[photo_id][()].astype(np.float32))
            if rows.ndim != 2 or not len(rows) or rows.shape[1] < 5:
                raise ValueError(f"photo {photo_id} has the shape {tuple(rows.shape)}")
        features, corners = rows[:, :-4], rows[:, -4:]
        if self.normalise:
            features[:, :VISUAL_SIZE] = F.normalize(features[:, :VISUAL_SIZE])
        boxes = corners - torch.tensor([1, 1, 0, 0])  # from 1-based and inclusive
        width, height = boxes[:, 2:].amax(0).ceil().clamp_min(1).int().tolist()
        return Regions(boxes, features.half(), (width, height))

    def phrases(self, texts: Sequence[str]) -> Phrases:
        with explaining(self.path):
            table = self.file["phrase_features"]
            return Phrases.of(torch.from_numpy(np.stack([table[self.rows[t]] for t in texts])))


def open_file(path: Path) -> Any:
    return import_extra("h5py", "dataset=hdf5", "hdf5").File(path)


def read_strings(strings: Any) -> list:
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
