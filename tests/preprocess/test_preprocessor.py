"""Gene selection, scaling and PCA, and their reuse between runs."""

from unittest.mock import Mock

import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp

import mnnlab
from mnnlab.preprocess import preprocessor
from tests.helpers import run_integration, simulate_adata


class RecomputedError(Exception):
    """A result that should have come from the cache was computed."""


@pytest.mark.slow
def test_preprocessor_matches_scanpy():
    adata = simulate_adata(400, n_genes=600, depth=300)
    actual = run_integration(adata, "uncorrected", n_genes=200, n_pcs=10)
    reference = adata.copy()
    sc.pp.normalize_total(reference, target_sum=1e4)
    sc.pp.log1p(reference)
    sc.pp.highly_variable_genes(reference, n_top_genes=200)
    genes = adata.var_names.get_indexer(actual.expression().var_names)
    # scanpy also selects genes that only one or two cells express.
    assert reference.var["highly_variable"].iloc[genes].mean() > 0.9
    scaled = sc.pp.scale(reference.X[:, genes].toarray(), max_value=10)
    assert scaled.max() == 10
    expected = sc.pp.pca(scaled, n_comps=10, svd_solver="full")
    np.testing.assert_allclose(np.abs(actual.embedding), np.abs(expected), atol=0.02)


def test_select_highly_variable_genes_ignores_batch_effect():
    adata = simulate_adata(200, 200, n_genes=300, batch_effect=0)
    counts = adata.X.toarray()
    counts[:, 0] = np.where(adata.obs["batch"] == "batch 1", counts.sum(axis=1) // 100, 0)
    adata.X = counts
    selected_genes = run_integration(adata, "uncorrected", n_genes=60).expression().var_names
    assert "Gene1" not in selected_genes


def test_preprocessor_reuses_model_until_values_change(monkeypatch):
    adata = simulate_adata()
    moments_spy = Mock(wraps=preprocessor.compute_gene_moments)
    monkeypatch.setattr(preprocessor, "compute_gene_moments", moments_spy)
    original_pcs = run_integration(adata, "uncorrected").embedding
    run_integration(adata, "seurat")
    assert moments_spy.call_count == 1
    adata.X.data[0] += 50
    assert not np.allclose(run_integration(adata, "uncorrected").embedding, original_pcs)


def test_preprocessor_fits_large_input_on_sample_without_densifying(monkeypatch):
    adata = simulate_adata(3000, 3000, n_genes=200, rng=1)
    full_fit_pcs = run_integration(adata, "uncorrected").embedding
    del adata.uns["mnnlab"]
    monkeypatch.setattr(preprocessor, "MAX_FIT_CELLS", 1500)
    original_toarray = sp.csr_array.toarray

    def densify_small_matrix(matrix, *args, **kwargs):
        assert matrix.shape[0] <= 2048
        return original_toarray(matrix, *args, **kwargs)

    monkeypatch.setattr(sp.csr_array, "toarray", densify_small_matrix)
    sample_fit_pcs = run_integration(adata, "uncorrected").embedding
    correlation = np.corrcoef(full_fit_pcs[:, 0], sample_fit_pcs[:, 0])[0, 1]
    assert 0.95 < abs(correlation) < 1 - 1e-7


def test_cache_directory_stores_preprocessing_and_rank_tests(tmp_path, monkeypatch):
    def compute_embedding(adata):
        return run_integration(adata, cache=tmp_path).embedding.tolist()

    def find_degs(adata):
        degs = mnnlab.find_markers(adata, group_key="cell_type", batch_key="batch", cache=tmp_path)
        return degs.to_dict()

    adata = simulate_adata()
    expected_embedding = compute_embedding(adata)
    expected_degs = find_degs(adata)
    raise_error = Mock(side_effect=RecomputedError)
    monkeypatch.setattr(preprocessor, "compute_gene_moments", raise_error)
    monkeypatch.setattr("mnnlab.markers.wilcoxon.compute_rank_sums", raise_error)
    identical_adata = simulate_adata()
    assert compute_embedding(identical_adata) == expected_embedding
    assert find_degs(identical_adata) == expected_degs
    modified_adata = simulate_adata()
    modified_adata.X.data[0] += 1
    with pytest.raises(RecomputedError):
        compute_embedding(modified_adata)
    with pytest.raises(RecomputedError):
        find_degs(modified_adata)


@pytest.mark.parametrize("row", [17, 2001, 5998])
def test_preprocessor_rejects_nan_outside_sampled_cells(row, monkeypatch):
    monkeypatch.setattr(preprocessor, "MAX_RANKING_CELLS", 100)
    adata = simulate_adata(3000, 3000)
    adata.X.data[adata.X.indptr[row]] = np.nan
    with pytest.raises(mnnlab.InputError, match=f"row {row}"):
        run_integration(adata)
