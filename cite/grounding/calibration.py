"""Fit the probability that a phrase is in a photo, or that a box is right, and its threshold."""

import numpy as np
import torch

from cite.model import BoxCalibration, Calibration
from cite.model.decoding import LEAST_LOGIT

SMALLEST_SLOPE = 1e-3  # probabilities must keep the order of the logits
# Where val leaves a wide choice of thresholds: the logit to prefer, and how far to keep from val's.
USUAL_CUT, MARGIN = -2.0, 0.5
ACCURACIES, POWERS = (0.01, 0.999), (0.01, 8)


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


def fit_best_boxes(probabilities: np.ndarray, hits: np.ndarray) -> dict[str, float]:
    """The likeliest `accuracy` and `power`, for a network's probabilities of its best boxes."""
    from scipy.optimize import minimize

    soft, probabilities = _softened(hits), probabilities.astype(float).clip(np.exp(LEAST_LOGIT), 1)

    def surprise(values: np.ndarray) -> float:
        accuracy, power = values
        scores = accuracy * probabilities**power
        return -(soft * np.log(scores) + (1 - soft) * np.log1p(-scores)).mean()

    accuracy, power = minimize(surprise, [soft.mean(), 1], bounds=[ACCURACIES, POWERS]).x
    return {"accuracy": float(accuracy), "power": float(power)}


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
