"""The hybrid Gaussian-Laplacian mixture and its Fisher vector (Klein et al., 2015)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

FLOOR = 1e-3  # on variances and Laplacian scales
WORDS_AT_ONCE = 256


class Mixture(NamedTuple):
    priors: Tensor  # (C,)
    locations: Tensor  # (C, D): the mean, or the median where Laplacian
    scales: Tensor  # (C, D): the standard deviation, or the mean absolute deviation
    laplacian: Tensor  # (C, D) bool

    def residuals(self, words: Tensor) -> Tensor:
        """(N, D) -> (N, C, D)."""
        return (words[:, None] - self.locations) / self.scales

    def posteriors(self, words: Tensor) -> Tensor:
        """(N, D) -> (N, C)."""
        widths = self.scales * torch.where(self.laplacian, 2, math.sqrt(2 * math.pi))
        constants = self.priors.log() - widths.log().sum(1)
        costs = [
            torch.where(self.laplacian, z.abs(), z.square() / 2).sum(2)
            for z in map(self.residuals, words.split(WORDS_AT_ONCE))
        ]
        return (constants - torch.cat(costs)).softmax(1)

    def fisher_vectors(self, words: Tensor, membership: Tensor) -> Tensor:
        """Words (N, D), and how often each phrase has each (P, N) -> (P, 2 C D).

        A phrase with no word gets zeros.
        """
        z = self.residuals(words)
        location = torch.where(self.laplacian, z.sign(), z)
        scale = torch.where(self.laplacian, z.abs() - 1, (z.square() - 1) / math.sqrt(2))
        weights = (self.posteriors(words) / self.priors.sqrt())[:, :, None]
        per_word = torch.cat([weights * location, weights * scale], dim=1).flatten(1)
        # The factor 1 / sqrt(words in the phrase) cancels in the final normalisation.
        sums = membership @ per_word
        return F.normalize(sums.sign() * sums.abs().sqrt())


def fit_mixture(words: Tensor, components: int, rounds: int, seed: int) -> Mixture:
    """Expectation-maximisation from a k-means start."""
    from sklearn.cluster import KMeans

    labels = KMeans(components, n_init=1, max_iter=20, random_state=seed).fit_predict(words.numpy())
    ascending = words.T.contiguous().argsort(dim=1)
    mixture = maximise(
        words, F.one_hot(torch.from_numpy(labels).long(), components).float(), ascending
    )
    for _ in range(rounds):
        mixture = maximise(words, mixture.posteriors(words), ascending)
    return mixture


def maximise(words: Tensor, posteriors: Tensor, ascending: Tensor) -> Mixture:
    """Fit both distributions to each component and dimension, and keep the likelier.

    `ascending` (D, N) orders the words along each dimension, for the weighted medians.
    """
    posteriors = posteriors + 1e-10  # a component that lost its words stays defined
    totals = posteriors.sum(0)
    fitted = []
    for weights in (posteriors / totals).T.contiguous():
        mean = weights @ words
        spread = weights @ (words - mean).square()
        variance = spread.clamp_min(FLOOR)
        middle = torch.searchsorted(weights[ascending].cumsum(1), torch.full((len(mean), 1), 0.5))
        median = words.gather(0, ascending.gather(1, middle).T)[0]
        deviation = weights @ (words - median).abs()
        width = deviation.clamp_min(FLOOR)

        gaussian_fit = -(torch.log(2 * math.pi * variance) + spread / variance) / 2
        laplacian = -torch.log(2 * width) - deviation / width > gaussian_fit
        fitted.append(
            (median.where(laplacian, mean), width.where(laplacian, variance.sqrt()), laplacian)
        )
    return Mixture(totals / totals.sum(), *map(torch.stack, zip(*fitted, strict=True)))
