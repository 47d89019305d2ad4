"""Region and phrase features from the CITE authors' files."""

import os
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cite.datasets.hdf5 import explaining, phrase_text, read_strings
from cite.regions import Regions

VISUAL_SIZE = 4096


class Hdf5Store:
    def __init__(self, path: Path, normalise: bool) -> None:
        self.path = path
        self.normalise = normalise
        self.handles: dict[int, h5py.File] = {}
        with explaining(path):
            texts = read_strings(self.file["phrases"])
        self.rows = {phrase_text(text): row for row, text in enumerate(texts)}

    @property
    def file(self) -> h5py.File:
        # A handle cannot be shared with a data loader's forked workers.
        if os.getpid() not in self.handles:
            self.handles[os.getpid()] = h5py.File(self.path)
        return self.handles[os.getpid()]

    def __getstate__(self) -> dict:
        return self.__dict__ | {"handles": {}}

    def regions(self, photo: str) -> Regions:
        with explaining(self.path):
            rows = torch.from_numpy(self.file[photo][()].astype(np.float32))
            if rows.ndim != 2 or not len(rows) or rows.shape[1] < 5:
                raise ValueError(f"photo {photo} has the shape {tuple(rows.shape)}")
        features, corners = rows[:, :-4], rows[:, -4:]
        if self.normalise:
            features[:, :VISUAL_SIZE] = F.normalize(features[:, :VISUAL_SIZE])
        boxes = corners - torch.tensor([1, 1, 0, 0])  # from 1-based and inclusive
        # The files give no photo size, and need none: their features include the spatial values.
        return Regions(boxes, features.half(), (0, 0))

    def canonical(self, phrase: str) -> str:
        return phrase

    def features(self, canonical: Sequence[str]) -> Tensor:
        with explaining(self.path):
            table = self.file["phrase_features"]
            return torch.from_numpy(np.stack([table[self.rows[text]] for text in canonical])).half()

    def is_complete(self) -> bool:
        return True

    def unknown_words(self, canonical: str) -> list[str]:
        return [canonical] if canonical == "unk" else []
