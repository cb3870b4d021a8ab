"""The basic behavior of mnnet and smnnet."""

import numpy as np
import pytest

import mnnlab
from tests.helpers import (
    compute_mixing,
    compute_neighbor_purity,
    find_neighbors,
    get_dataset_path,
    run_integration,
    simulate_adata,
    simulate_unshared_types,
)
from tests.methods.mnnet_helpers import build_adata, compute_batch_difference, compute_type_purity


def simulate_blobs(rng, batch_sizes, type_proportions):
    """Simulate distinct types, with a shift per batch and a smaller one per batch and type."""
    n_batches = len(batch_sizes)
    n_types = len(type_proportions)
    batches = np.repeat(np.arange(n_batches), batch_sizes)
    types = rng.choice(n_types, len(batches), p=type_proportions)
    shifts = rng.normal(0, 1.2, (n_batches, 1, 30)) + rng.normal(0, 0.3, (n_batches, n_types, 30))
    centroids = rng.normal(0, 2.5, (n_types, 30))
    points = centroids[types] + shifts[batches, types] + rng.normal(size=(len(types), 30))
    return build_adata(points, batches, types)


def find_row_neighbors(points, rows):
    """Return the 11 nearest points of each of `rows`, itself included."""
    squared_distances = [np.square(points - points[row]).sum(axis=1) for row in rows]
    return np.argpartition(squared_distances, 11, axis=1)[:, :11]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mnnet", "smnnet"])
@pytest.mark.parametrize("composition", [(1, 1, 1), ((4, 1, 1), (1, 1, 4))])
def test_mnnet_does_not_change_data_without_batch_effect(method, composition):
    adata = simulate_adata(300, 300, batch_effect=0, composition=composition)
    with pytest.warns(mnnlab.MnnlabWarning, match="no batch effect"):
        result = mnnlab.integrate(adata, batch_key="batch", label_key="cell_type", method=method)
    expected = run_integration(adata, "uncorrected").embedding
    np.testing.assert_array_equal(result.embedding, expected)
    assert len(run_integration(adata, method, test_first=False).pairs) > 0


def test_mnnet_separates_unshared_types_without_labels():
    adata = simulate_unshared_types()
    types = adata.obs["cell_type"]
    is_unshared = types.isin(["type 1", "type 2"]).to_numpy()
    result = run_integration(adata)
    assert compute_neighbor_purity(result, types)[is_unshared].mean() > 0.98
    assert compute_mixing(result.embedding[~is_unshared], adata.obs["batch"][~is_unshared]) > 0.8
    assert "no counterpart" in result.notes[0]
    merged = run_integration(adata, keep_unshared=False)
    assert compute_neighbor_purity(merged, types)[is_unshared].mean() < 0.9


def test_mnnet_aligns_single_type_batches_with_mixed_batch():
    composition = ((1, 0), (0, 1), (1, 1))
    adata = simulate_adata(250, 240, 230, n_genes=300, n_types=2, composition=composition)
    result = run_integration(adata)
    assert compute_type_purity(result, adata) > 0.98
    assert compute_neighbor_purity(result, adata.obs["batch"]).mean() < 0.7


def test_mnnet_corrects_single_cell_type():
    adata = simulate_adata(250, 200, n_genes=300, n_types=1)
    assert compute_mixing(run_integration(adata), adata.obs["batch"]) > 0.8


@pytest.mark.slow
def test_mnnet_preserves_trajectory():
    adata = simulate_adata(500, 500, n_genes=1500, trajectory=True)
    is_on_trajectory = adata.obs["pseudotime"].notna().to_numpy()
    pseudotime = adata.obs["pseudotime"].to_numpy()[is_on_trajectory]

    def compute_error(points):
        return np.abs(pseudotime[find_neighbors(points)].mean(axis=1) - pseudotime).mean()

    uncorrected = run_integration(adata, "uncorrected").embedding[is_on_trajectory]
    corrected = run_integration(adata).embedding[is_on_trajectory]
    # A random order gives an error of 0.25.
    assert compute_error(corrected) < min(compute_error(uncorrected), 0.12)
    assert compute_mixing(corrected, adata.obs["batch"][is_on_trajectory]) > 0.8


@pytest.mark.slow
def test_mnnet_sketch_keeps_rare_type_and_corrects_small_batch(rng):
    adata = simulate_blobs(rng, [30_000, 20_000, 40], [0.5, 0.3, 0.199, 0.001])
    points = run_integration(adata, use_rep="points").embedding
    batches = adata.obs["batch"].to_numpy()

    rare_rows = np.flatnonzero(adata.obs["cell_type"] == 3)
    rare_neighbors = find_row_neighbors(points, rare_rows)
    assert np.isin(rare_neighbors, rare_rows).mean() > 0.95
    assert (batches[rare_neighbors] != batches[rare_rows, None]).mean() > 0.25

    small_batch_rows = np.flatnonzero(batches == 2)
    assert np.isin(find_row_neighbors(points, small_batch_rows), small_batch_rows).mean() < 0.2


@pytest.mark.slow
def test_mnnet_mixes_many_batches_of_unequal_size(rng):
    adata = simulate_blobs(rng, [2000, *rng.integers(20, 120, 79)], [0.5, 0.3, 0.2])
    result = run_integration(adata, use_rep="points")
    assert result.cautions == []
    assert compute_mixing(result, adata.obs["batch"]) > 0.85
    assert compute_type_purity(result, adata) > 0.98


def test_mnnet_corrects_genes_that_are_not_variable():
    adata = simulate_adata(300, 300, n_genes=300)
    batches = adata.obs["batch"]
    result = run_integration(adata, n_genes=100)
    genes = adata.var_names.difference(result.expression().var_names)
    corrected = np.expm1(result.expression(genes).to_df())
    uncorrected = np.expm1(run_integration(adata, "uncorrected").expression(genes).to_df())
    initial_difference = compute_batch_difference(uncorrected, batches)
    assert compute_batch_difference(corrected, batches) < 0.25 * initial_difference


@pytest.mark.slow
def test_smnnet_benefits_from_partial_and_noisy_labels(rng):
    adata = simulate_adata(400, 350, n_genes=200, n_types=5, depth=250)
    codes = adata.obs["cell_type"].cat.codes.to_numpy()
    is_wrong = rng.random(len(codes)) < 0.2
    wrong_codes = (codes + rng.integers(1, 5, len(codes))) % 5
    is_labeled = rng.random(len(codes)) < 0.5
    adata.obs["noisy"] = np.where(is_labeled, np.where(is_wrong, wrong_codes, codes), np.nan)
    run_integration(adata)
    run_integration(adata, "smnnet", label_key="noisy")
    scores = mnnlab.score(adata, batch_key="batch", label_key="cell_type")["scib_total"]
    assert scores["X_smnnet"] > scores["X_mnnet"] > scores["X_uncorrected"]


@pytest.mark.slow
def test_mnnet_preserves_t_cell_subsets():
    adata = mnnlab.read(get_dataset_path("pbmc3k_zheng_sorted.h5ad"))
    uncorrected = run_integration(adata, "uncorrected").embedding
    corrected = run_integration(adata).embedding
    for batch in adata.obs["batch"].unique():
        is_selected = ((adata.obs["batch"] == batch) & (adata.obs["cell_type"] == "T")).to_numpy()
        subsets = adata.obs["cell_type_published"][is_selected]
        uncorrected_purity = compute_neighbor_purity(uncorrected[is_selected], subsets).mean()
        corrected_purity = compute_neighbor_purity(corrected[is_selected], subsets).mean()
        # The purities are equal in the sorted batch, and vary by 0.004 between seeds.
        assert corrected_purity > uncorrected_purity - 0.01


@pytest.mark.slow
def test_mnnet_detects_effect_between_two_sets_of_many_batches(rng):
    adata = simulate_blobs(rng, [2000, 2000], [0.5, 0.3, 0.2])
    adata.obs["donor"] = 40 * adata.obs["batch"] + rng.integers(40, size=adata.n_obs)
    adata.obs["random_batch"] = rng.integers(80, size=adata.n_obs)
    result = run_integration(adata, batch_key="donor", use_rep="points")
    assert compute_mixing(result, adata.obs["batch"]) > 0.85
    finding = mnnlab.check(result, label_key="cell_type", trials=False).loc["Batch effect"]
    assert finding["figures"]["effect size"] == pytest.approx(0.5, abs=0.1)
    control = run_integration(adata, batch_key="random_batch", use_rep="points")
    assert "no batch effect" in control.cautions[0]


@pytest.mark.slow
def test_mnnet_mixes_technologies_when_batches_are_nested_donors(rng):
    adata = mnnlab.read(get_dataset_path("pancreas_baron_segerstolpe.h5ad"))
    technology = adata.obs["batch"]
    adata.obs["donor"] = 4 * technology.cat.codes + rng.integers(4, size=adata.n_obs)
    mixing_by_donor = compute_mixing(run_integration(adata, batch_key="donor"), technology)
    mixing_by_technology = compute_mixing(run_integration(adata), technology)
    assert mixing_by_donor > 0.7 * mixing_by_technology
