"""Fit the probability that a phrase is in a photo, and the threshold on it."""

import numpy as np
import torch

from cite.model import Calibration

SMALLEST_SLOPE = 1e-3  # probabilities must keep the order of the logits


def fit_calibration(present: np.ndarray, absent: np.ndarray) -> Calibration:
    """Platt scaling at even odds, then the threshold with the best mean of both recalls."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_curve

    if not len(present) or not len(absent):
        return Calibration()
    logits, labels = labelled(present, absent)
    fitted = LogisticRegression(class_weight="balanced").fit(logits[:, None], labels)
    slope, intercept = max(float(fitted.coef_[0, 0]), SMALLEST_SLOPE), float(fitted.intercept_[0])
    scores = (
        Calibration(slope=slope, intercept=intercept)
        .probabilities(torch.from_numpy(logits))
        .numpy()
    )
    accepted_absent, accepted_present, cuts = roc_curve(labels, scores, drop_intermediate=False)
    best = 1 + int((accepted_present - accepted_absent)[1:].argmax())  # the first cut is infinite
    below = cuts[best + 1] if best + 1 < len(cuts) else 0.0
    return Calibration(slope=slope, intercept=intercept, threshold=float(cuts[best] + below) / 2)


def labelled(present: np.ndarray, absent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([present, absent]), np.repeat([1, 0], [len(present), len(absent)])
