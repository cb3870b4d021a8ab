"""Results do not depend on how cells, genes and batches are ordered or named."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.spatial.distance import pdist

from tests.helpers import (
    CORRECTION_METHODS,
    compute_neighbor_purity,
    get_dense_values,
    run_integration,
    simulate_adata,
)

# The other methods draw minibatches, clusters or trees by row index, so for them a permutation
# has the effect of another seed.
ORDER_INVARIANT_METHODS = {"uncorrected", "seurat", "ismnn", "mnncorrect", "smnn"}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["uncorrected", *CORRECTION_METHODS])
def test_integrate_is_invariant_to_order_of_cells_and_genes(method):
    # With fewer epochs, these networks vary in purity between seeds by more than the tolerance.
    options = {"epochs": 60} if method in ("deepmnn", "scgen") else {}
    adata = simulate_adata()
    cell_types = adata.obs["cell_type"]
    expected = run_integration(adata.copy(), method, **options)
    expected_purity = compute_neighbor_purity(expected, cell_types).mean()
    for seed in range(3):
        rng = np.random.default_rng(seed)
        cell_order = rng.permutation(adata.n_obs)
        shuffled_adata = adata[cell_order, rng.permutation(adata.n_vars)].copy()
        input_matrix = shuffled_adata.X.copy()
        actual = run_integration(shuffled_adata, method, **options)
        if method in ORDER_INVARIANT_METHODS:
            expected_distances = pdist(expected.embedding[cell_order])
            assert np.corrcoef(expected_distances, pdist(actual.embedding))[0, 1] > 0.995
        actual_purity = compute_neighbor_purity(actual, cell_types.iloc[cell_order]).mean()
        misaligned_purity = compute_neighbor_purity(actual, cell_types).mean()
        assert actual_purity == pytest.approx(expected_purity, abs=0.2)
        assert actual_purity > misaligned_purity + 0.1
        assert np.array_equal(shuffled_adata.X.data, input_matrix.data)
        assert np.array_equal(shuffled_adata.X.indices, input_matrix.indices)


@pytest.mark.slow
@pytest.mark.parametrize("method", CORRECTION_METHODS)
@settings(max_examples=3, derandomize=True, deadline=None, database=None)
@given(names=st.lists(st.text(min_size=1).filter(str.strip), min_size=3, max_size=3, unique=True))
def test_integrate_is_invariant_to_batch_names(method, names):
    adata = simulate_adata(60, 50, 50)
    expected = get_dense_values(run_integration(adata, method))
    adata.obs["batch"] = np.array(names, dtype=object)[adata.obs["batch"].cat.codes]
    actual = get_dense_values(run_integration(adata, method))
    np.testing.assert_array_equal(actual, expected)
