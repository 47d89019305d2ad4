"""Turn a network's logit into the probability that the phrase is in the photo."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cite.registry import Settings

SMALLEST_SLOPE = 1e-3  # scores must keep the order of the logits


class Calibration(Settings):
    slope: float = Field(default=1.0, gt=0)
    intercept: float = 0.0
    threshold: float = Field(default=0.0, ge=0, le=1)  # a phrase that scores under this is absent

    def scores(self, logits: Tensor) -> Tensor:
        return torch.sigmoid(self.slope * logits.float() + self.intercept)


def fit_calibration(present: np.ndarray, absent: np.ndarray) -> Calibration:
    """Platt scaling at even odds, then the threshold with the best mean of both recalls."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_curve

    if not len(present) or not len(absent):
        return Calibration()
    logits, labels = labelled(present, absent)
    fitted = LogisticRegression(class_weight="balanced").fit(logits[:, None], labels)
    slope, intercept = max(float(fitted.coef_[0, 0]), SMALLEST_SLOPE), float(fitted.intercept_[0])
    scores = Calibration(slope=slope, intercept=intercept).scores(torch.from_numpy(logits)).numpy()
    accepted_absent, accepted_present, cuts = roc_curve(labels, scores, drop_intermediate=False)
    best = 1 + int((accepted_present - accepted_absent)[1:].argmax())  # the first cut is infinite
    below = cuts[best + 1] if best + 1 < len(cuts) else 0.0
    return Calibration(slope=slope, intercept=intercept, threshold=float(cuts[best] + below) / 2)


def labelled(present: np.ndarray, absent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([present, absent]), np.repeat([1, 0], [len(present), len(absent)])
