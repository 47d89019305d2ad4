"""Fit the probability that a phrase is in a photo, or that a box is right, and its threshold."""

from typing import Any

import numpy as np
import torch

from cite.model import BoxCalibration, Calibration
from cite.model.decoding import LEAST_LOGIT

SMALLEST_SLOPE = 1e-3  # probabilities must keep the order of the logits
# Where val leaves a wide choice of thresholds: the logit to prefer, and how far to keep from val's.
USUAL_CUT, MARGIN = -2.0, 0.5
ACCURACIES, POWERS = (0.01, 0.999), (0.01, 8)
SUPPORT_PRIOR = 2  # keeps its weights near zero where val has few bare names


def fit_calibration(present: np.ndarray, absent: np.ndarray) -> Calibration:
    """Platt scaling at even odds, then the threshold with the best mean of both recalls."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_curve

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


def fit_best_boxes(
    probabilities: np.ndarray, hits: np.ndarray, support: np.ndarray
) -> dict[str, Any]:
    """The likeliest `accuracy`, `power` and `support`, for a network's best boxes."""
    from scipy.optimize import minimize
    from scipy.special import log_expit, logit

    soft, probabilities = _softened(hits), probabilities.astype(float).clip(np.exp(LEAST_LOGIT), 1)

    def surprise(values: np.ndarray) -> float:
        (accuracy, power), weights = values[:2], values[2:]
        odds = logit(accuracy * probabilities**power) + support @ weights
        likelihood = (soft * log_expit(odds) + (1 - soft) * log_expit(-odds)).sum()
        return (SUPPORT_PRIOR * weights @ weights - likelihood) / len(hits)

    bounds = [ACCURACIES, POWERS, (None, None), (0, None)]
    accuracy, power, *weights = minimize(surprise, [soft.mean(), 1, 0, 0], bounds=bounds).x.tolist()
    return {"accuracy": accuracy, "power": power, "support": tuple(weights)}


def fit_detection(logits: np.ndarray, hits: np.ndarray, objects: int) -> BoxCalibration:
    """Platt scaling of boxes' logits, then the threshold with the best F1.

    False boxes are the negatives, so it needs no absent class.
    """
    from sklearn.linear_model import LogisticRegression

    order = np.argsort(-logits, kind="stable")
    logits, hits, right = logits[order], hits[order], int(hits.sum())
    if not right:
        return BoxCalibration(threshold=float(torch.tensor(USUAL_CUT).sigmoid()))
    soft = _softened(hits)
    rows, labels = labelled(logits, logits)
    fitted = LogisticRegression(alpha=0.01).fit(
        rows[:, None], labels, np.concatenate([soft, 1 - soft])
    )
    slope, intercept = max(float(fitted.coef_[0, 0]), SMALLEST_SLOPE), float(fitted.intercept_[0])
    best = int((hits.cumsum() / (np.arange(1, len(hits) + 1) + objects)).argmax())
    above, below = logits[best], np.append(logits, -np.inf)[best + 1]
    margin = min(MARGIN, (above - below) / 2)
    cut = torch.tensor(np.clip(USUAL_CUT, below + margin, above - margin))
    threshold = BoxCalibration(slope=slope, intercept=intercept).probabilities(cut)
    return BoxCalibration(slope=slope, intercept=intercept, threshold=float(threshold))


def _softened(hits: np.ndarray) -> np.ndarray:
    """Platt's labels, which keep a small val split from giving certainty."""
    right = hits.sum()
    return np.where(hits, (right + 1) / (right + 2), 1 / (len(hits) - right + 2))


def labelled(present: np.ndarray, absent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([present, absent]), np.repeat([1, 0], [len(present), len(absent)])
