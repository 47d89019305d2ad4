import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.decomposition import PCA

from cite.features.fisher import Mixture, fit_mixture, maximise
from cite.features.hglmm import _fit_pca


def plain_fisher_vector(mixture, words):
    """Klein et al.'s formulas, one number at a time."""
    priors, locations, scales, laplacian = (part.numpy() for part in mixture)
    components, dimensions = locations.shape
    vector = np.zeros((2, components, dimensions))
    for word in words.numpy().astype(float):
        densities = priors.astype(float)
        for c, d in np.ndindex(components, dimensions):
            family = stats.laplace if laplacian[c, d] else stats.norm
            densities[c] *= family.pdf(word[d], locations[c, d], scales[c, d])
        for c, d in np.ndindex(components, dimensions):
            g, root = densities[c] / densities.sum(), np.sqrt(len(words) * priors[c])
            gap, scale = word[d] - locations[c, d], scales[c, d]
            if laplacian[c, d]:
                vector[:, c, d] += g * np.sign(gap) / root, g * (abs(gap) / scale - 1) / root
            else:
                vector[:, c, d] += (
                    g * gap / scale / root,
                    g * (gap**2 / scale**2 - 1) / (np.sqrt(2) * root),
                )
    vector = np.sign(vector.ravel()) * np.sqrt(np.abs(vector.ravel()))
    return vector / np.linalg.norm(vector)


def test_fisher_vectors_match_the_formulas():
    mixture = Mixture(
        torch.tensor([0.2, 0.3, 0.5]),
        torch.randn(3, 4),
        torch.rand(3, 4) + 0.7,
        torch.rand(3, 4) > 0.5,
    )
    words = torch.randn(3, 4)
    found = mixture.fisher_vectors(words, torch.tensor([[1.0, 0, 0], [2, 1, 1], [0, 0, 0]]))
    np.testing.assert_allclose(found[0], plain_fisher_vector(mixture, words[:1]), atol=1e-4)
    np.testing.assert_allclose(
        found[1], plain_fisher_vector(mixture, words[[0, 0, 1, 2]]), atol=1e-4
    )
    assert not found[2].any()


def test_each_dimension_gets_the_distribution_that_made_it():
    chance = np.random.default_rng(0)
    near = np.stack([chance.normal(0, 1, 3000), chance.laplace(0, 0.5, 3000)], axis=1)
    far = np.stack([chance.laplace(20, 1, 1000), chance.normal(20, 2, 1000)], axis=1)
    mixture = fit_mixture(torch.tensor(np.concatenate([near, far])).float(), 2, 10, seed=0)
    order = mixture.locations[:, 0].argsort()
    assert mixture.laplacian[order].tolist() == [[False, True], [True, False]]
    np.testing.assert_allclose(mixture.priors[order], [0.75, 0.25], atol=0.01)
    np.testing.assert_allclose(mixture.locations[order], [[0, 0], [20, 20]], atol=0.2)
    np.testing.assert_allclose(mixture.scales[order], [[1, 0.5], [1, 2]], rtol=0.1)


def test_the_laplacian_uses_the_weighted_median():
    words = torch.tensor([[0.0], [1], [2], [3], [50]])
    weights = torch.tensor([[1.0], [8], [2], [1], [0.2]])
    mixture = maximise(words, weights, words.T.argsort(dim=1))
    assert mixture.laplacian.item() and mixture.locations.item() == 1
    assert mixture.scales.item() == pytest.approx((1 + 2 + 2 + 0.2 * 49) / 12.2)


def test_pca_matches_scikit_learn():
    rows = torch.randn(30, 50) * torch.linspace(3, 0.1, 50)
    wanted = PCA(5).fit(rows.numpy()).components_
    found = _fit_pca(rows.clone(), 5)["pca_axes"].float().numpy()
    np.testing.assert_allclose(np.abs((found * wanted).sum(1)), 1, atol=2e-3)
    assert len(_fit_pca(rows.clone(), 100)["pca_axes"]) == 29
