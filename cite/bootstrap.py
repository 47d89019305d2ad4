"""Confidence intervals from resampling photos, since one photo's rows stand or fall together."""

import numpy as np

RESAMPLES = 2000


def resampled_shares(hits: np.ndarray, sizes: np.ndarray, photos: np.ndarray) -> np.ndarray:
    """(..., RESAMPLES): the share of hits (..., rows) among the rows' `sizes` in each draw.

    A row counts as often as all of its `photos` (rows, 1 or more) are drawn.
    """
    chance, count = np.random.default_rng(0), photos.max() + 1
    shares: list[np.ndarray] = []
    while len(shares) < RESAMPLES:
        weights = np.bincount(chance.integers(count, size=count), minlength=count)[photos].prod(1)
        if weights.any():
            shares.append(hits @ weights / (sizes @ weights))
    return np.array(shares).T


def interval(shares: np.ndarray) -> list[float]:
    """The middle 95%."""
    return np.percentile(shares, [2.5, 97.5]).tolist()


def wilson_interval(share: float, photos: int) -> list[float]:
    """At 95%, as if each photo were a single trial."""
    prior = 1.96**2 / photos
    reach = np.sqrt(prior * (share * (1 - share) + prior / 4))
    return ((share + prior / 2 + np.array([-reach, reach])) / (1 + prior)).clip(0, 1).tolist()
