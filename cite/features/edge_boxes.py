"""Edge Boxes (Zitnick and Dollar, 2014), through OpenCV."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveFloat

from cite.boxes import clip, extent
from cite.errors import CiteError
from cite.features.base import PROPOSERS, Proposer, boxes_only
from cite.images import fit_longer_side
from cite.regions import Regions

SMALLEST_SIDE = 32  # OpenCV's filters need room


@PROPOSERS.register("edge_boxes")
class EdgeBoxes(Proposer):
    count: int = Field(default=200, ge=1, le=10_000)
    side: int = Field(
        default=256, ge=SMALLEST_SIDE, le=2048
    )  # the longer side at which boxes are sought
    blur: PositiveFloat = 1.5
    alpha: float = Field(default=0.65, ge=0.5, lt=1)
    beta: float = Field(default=0.65, gt=0, le=1)
    min_score: float = Field(default=0.01, ge=0)
    min_area: float = Field(default=0.004, gt=0, lt=1)  # as a fraction of side x side
    edge_model: Path | None = None  # a structured forest, such as OpenCV's model.yml.gz

    files: ClassVar[tuple[str, ...]] = ("edge_model",)
    nested: ClassVar[bool] = True

    def prepare(self) -> None:
        _ = self.forest

    @cached_property
    def forest(self) -> Any:
        if self.edge_model is None:
            return None
        cv2 = _opencv()
        try:
            return cv2.ximgproc.createStructuredEdgeDetection(str(self.edge_model))
        except (cv2.error, SystemError) as error:
            raise CiteError(
                f"{self.edge_model} is not an OpenCV structured-forest model."
            ) from error

    def propose(self, photo: Image.Image, photo_id: str) -> Regions:
        small = fit_longer_side(photo, self.side, SMALLEST_SIDE)
        rgb = np.asarray(small, dtype=np.float32) / 255
        edges = gradient_edges(rgb, self.blur) if self.forest is None else self._forest_edges(rgb)
        finder = _opencv().ximgproc.createEdgeBoxes(
            alpha=self.alpha,
            beta=self.beta,
            minScore=self.min_score,
            maxBoxes=self.count,
            minBoxArea=self.min_area * self.side**2,
        )
        # OpenCV gives the first pixel counted from 1, and the distance to the last.
        found = torch.from_numpy(np.array(finder.getBoundingBoxes(*edges)[0], np.float32))
        corner, span = found.reshape(-1, 4).chunk(2, dim=1)
        boxes = clip(torch.cat([corner - 1, corner + span], dim=1), small.size)
        return boxes_only(boxes / extent(small.size, boxes) * extent(photo.size, boxes), photo)

    def _forest_edges(self, rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        strength = self.forest.detectEdges(rgb)
        orientation = self.forest.computeOrientation(strength)
        return self.forest.edgesNms(strength, orientation), orientation

    def departures(self) -> list[str]:
        edges = "" if self.edge_model else ", on colour gradients instead of a structured forest"
        return [f"Edge Boxes are sought at {self.side} pixels{edges}"]


def gradient_edges(rgb: np.ndarray, blur: float) -> tuple[np.ndarray, np.ndarray]:
    """Thin colour edges in [0, 1], and the direction of their normals in [0, pi)."""
    cv2 = _opencv()
    lab = cv2.GaussianBlur(cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab), (0, 0), blur)
    dx, dy = cv2.Sobel(lab, cv2.CV_32F, 1, 0), cv2.Sobel(lab, cv2.CV_32F, 0, 1)
    strongest = (dx**2 + dy**2).argmax(axis=2)[..., None]
    dx, dy = (np.take_along_axis(slope, strongest, axis=2)[..., 0] for slope in (dx, dy))
    strength = np.hypot(dx, dy)

    # Keep a pixel only where it is at least as strong as both neighbours across the edge.
    y, x = np.indices(strength.shape, dtype=np.float32)
    step_x, step_y = dx / (strength + 1e-6), dy / (strength + 1e-6)
    ahead = cv2.remap(strength, x + step_x, y + step_y, cv2.INTER_LINEAR)
    behind = cv2.remap(strength, x - step_x, y - step_y, cv2.INTER_LINEAR)
    ridge = strength >= np.maximum(ahead, behind)

    # The floor keeps rounding noise on a blank photo from being scaled up into edges.
    scale = max(float(np.percentile(strength, 99.5)), 1.0)
    return np.minimum(strength / scale, 1) * ridge, np.arctan2(dy, dx) % np.float32(np.pi)


def _opencv() -> Any:
    import cv2

    if not hasattr(getattr(cv2, "ximgproc", None), "createEdgeBoxes"):
        raise CiteError(
            "A plain OpenCV package hides the contrib one that has Edge Boxes. Run: pip uninstall "
            "opencv-python opencv-python-headless && "
            "pip install --force-reinstall --no-deps opencv-contrib-python-headless"
        )
    return cv2
