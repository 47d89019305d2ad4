"""Proposals that another program wrote: `<folder>/<photo id>.txt`, a box a line, best first."""

from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field

from cite.boxes import clip, from_inclusive
from cite.errors import CiteError, reason
from cite.features.base import PROPOSERS, Proposer, boxes_only
from cite.regions import Regions
from cite.storage import file_digest


@PROPOSERS.register("files")
class ProposalFiles(Proposer):
    folder: Path  # holds <photo id>.txt, with x0 y0 x1 y1 a line, best first
    count: int = Field(default=200, ge=1, le=10_000)
    # Inclusive corners name a box's first and last pixel, counted from 0 or 1.
    corners: Literal["exclusive", "inclusive0", "inclusive1"] = "exclusive"

    nested: ClassVar[bool] = True
    stands_alone: ClassVar[bool] = False

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"folder": None}  # each file's contents are in the key

    def other_input(self, photo_id: str) -> str:
        return file_digest(self._path(photo_id))

    def propose(self, photo: Image.Image, photo_id: str) -> Regions:
        path = self._path(photo_id)
        try:
            lines = path.read_text("utf-8-sig").replace(",", " ").strip().splitlines()
            rows = np.loadtxt(lines, ndmin=2)[: self.count] if lines else np.empty((0, 4))
        except ValueError as error:
            raise CiteError(f"{path} must hold rows of x0 y0 x1 y1: {reason(error)}") from error
        if rows.shape[1] not in (4, 5):
            raise CiteError(f"{path} has {rows.shape[1]} columns; write x0 y0 x1 y1 [score].")
        rows = rows[:, :4]
        wrong = ~(np.isfinite(rows).all(axis=1) & (rows[:, 2:] >= rows[:, :2]).all(axis=1))
        if wrong.any():
            raise CiteError(f"{path}, row {wrong.argmax() + 1}: this is not a box x0 y0 x1 y1.")
        if self.corners != "exclusive":
            rows = np.array([from_inclusive(row, int(self.corners[-1])) for row in rows])
        return boxes_only(clip(torch.from_numpy(rows).reshape(-1, 4), photo.size), photo)

    def _path(self, photo_id: str) -> Path:
        path = self.folder.expanduser() / f"{photo_id}.txt"
        if not path.is_file():
            raise CiteError(f"Proposals come from files here, and {path} does not exist.")
        return path

    def departures(self) -> list[str]:
        return ["proposals come from files"]
