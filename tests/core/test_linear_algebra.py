import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from statsmodels.multivariate.manova import MANOVA

from mnnlab.core.eigen import compute_top_eigenpairs, refine_top_eigenvectors
from mnnlab.core.manova import compute_batch_f_statistic
from mnnlab.core.pca import fit_sparse_principal_axes
from mnnlab.core.sparse_rows import SparseRows, TransposedRows
from mnnlab.methods.mnnet.denoising import compute_reliability_filter
from mnnlab.methods.seurat.cca import compute_canonical_vectors


def simulate_low_rank_matrix(rng, n_rows, loadings):
    n_factors, n_columns = loadings.shape
    signal = rng.normal(size=(n_rows, n_factors)) @ loadings
    noise = rng.normal(size=(n_rows, n_columns))
    return torch.tensor(signal + noise).float()


def standardize_rows(values):
    return (values - values.mean(1, keepdim=True)) / values.std(1, keepdim=True)


@pytest.mark.parametrize("n_rows", [2000, 12])
def test_compute_top_eigenpairs_matches_full_decomposition_at_any_rank(rng, n_rows):
    values = simulate_low_rank_matrix(rng, n_rows, rng.normal(size=(5, 600)) / 3)
    gram = values.T @ values
    actual, vectors = compute_top_eigenpairs(gram.matmul, 600, 30, gram)
    expected = torch.linalg.eigvalsh(gram).flip(0)[:30]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=0.05)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(30), atol=1e-3)


@pytest.mark.parametrize("min_value", [-1.0, 2.5], ids=["dense", "sparse"])
def test_fit_sparse_principal_axes_matches_svd_under_each_scaling(rng, min_value):
    values = simulate_low_rank_matrix(rng, 1500, rng.normal(size=(5, 600)) / 2)
    values[values < min_value] = 0
    scales = torch.tensor(np.array([np.ones(600), rng.uniform(0.2, 2, 600)]), dtype=torch.float32)
    mean, all_loadings = fit_sparse_principal_axes(sp.csr_array(values.numpy()), scales, 30)
    np.testing.assert_allclose(mean, values.mean(dim=0), atol=1e-5)
    for scale, loadings in zip(scales, all_loadings, strict=True):
        scaled = (values - mean) * scale
        actual = (scaled @ loadings).norm(dim=0)
        np.testing.assert_allclose(actual, torch.linalg.svdvals(scaled)[:30], rtol=2e-3)


def test_compute_canonical_vectors_matches_svd_of_cross_product(rng):
    loadings = rng.normal(size=(6, 100)) * np.arange(1, 7)[:, None]
    first = simulate_low_rank_matrix(rng, 400, loadings)
    second = simulate_low_rank_matrix(rng, 300, loadings)
    u, _, vt = torch.linalg.svd(standardize_rows(first) @ standardize_rows(second).T)
    left, right = compute_canonical_vectors(first, second, 6)
    np.testing.assert_allclose(left @ right.T, u[:, :6] @ vt[:6], atol=1e-4)


@pytest.mark.parametrize(
    ("n_batches", "n_types", "n_dimensions"), [(2, 3, 2), (4, 3, 10), (3, 1, 2)]
)
def test_compute_batch_f_statistic_matches_statsmodels(rng, n_batches, n_types, n_dimensions):
    labels = rng.integers(n_types, size=300)
    batches = (rng.integers(n_batches, size=300) + (rng.random(300) < 0.3) * labels) % n_batches
    points = rng.normal(size=(300, n_dimensions)) + 0.3 * batches[:, None] + labels[:, None]
    responses = pd.DataFrame(points).add_prefix("y")
    terms = "C(label) + C(batch)" if n_types > 1 else "C(batch)"
    formula = f"{' + '.join(responses)} ~ {terms}"
    model = MANOVA.from_formula(formula, responses.assign(label=labels, batch=batches))
    expected = model.mv_test()["C(batch)"]["stat"].loc["Pillai's trace", "F Value"]

    actual = compute_batch_f_statistic(*map(torch.tensor, (points, batches, labels)))
    assert actual == pytest.approx(expected)


def test_compute_batch_f_statistic_ignores_unlabeled_and_unshared_cells(rng):
    points = torch.tensor(rng.normal(size=(200, 3)))
    batches = torch.arange(200) % 2
    labels = torch.zeros(200, dtype=torch.long)
    labels[100:150] = -1
    labels[150::2] = 1  # only in batch 0
    labels[151::2] = 2  # only in batch 1
    expected = compute_batch_f_statistic(points[:100], batches[:100], labels[:100])
    assert compute_batch_f_statistic(points, batches, labels) == pytest.approx(expected)
    assert np.isnan(compute_batch_f_statistic(points, batches, batches))


def test_compute_reliability_filter_attenuates_noise_without_removing_it():
    gains = compute_reliability_filter(torch.tensor([50.0, 1.0]).diag(), torch.eye(2), 2).diag()
    assert 10 < gains[0] / gains[1] < 50


def test_refine_top_eigenvectors_improves_perturbed_start(rng):
    values = simulate_low_rank_matrix(rng, 2000, rng.normal(size=(5, 600)))
    gram = values.T @ values
    expected = torch.linalg.eigh(gram).eigenvectors[:, -5:]
    start = expected + torch.tensor(rng.normal(0, 0.04, (600, 5))).float()  # 45° from `expected`
    vectors = refine_top_eigenvectors(gram.matmul, start)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(5), atol=1e-4)
    assert (expected.T @ vectors).norm(dim=0).min() > 0.99


@pytest.mark.parametrize("n_columns", [1, 16, 50])
def test_sparse_products_match_scipy(rng, n_columns):
    matrix = sp.random_array((8000, 40), density=0.1, format="csr", dtype=np.float32, rng=rng)
    cpu = torch.device("cpu")
    right = rng.random((40, n_columns), np.float32)
    product = SparseRows.from_csr(matrix, cpu) @ torch.from_numpy(right)
    np.testing.assert_allclose(product, matrix @ right, rtol=1e-4)
    transposed_product = TransposedRows.from_csr(matrix, cpu) @ product
    np.testing.assert_allclose(transposed_product, matrix.T @ product.numpy(), rtol=1e-4)
