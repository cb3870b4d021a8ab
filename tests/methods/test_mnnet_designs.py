"""mnnet on experimental designs for which it is known which cells must mix."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import mnnlab
from tests.helpers import (
    compute_mixing,
    compute_neighbor_overlap,
    compute_neighbor_purity,
    find_neighbors,
    get_dataset_path,
    run_integration,
    simulate_adata,
)
from tests.methods.mnnet_helpers import (
    build_adata,
    build_obs,
    compute_batch_difference,
    compute_min_type_mixing,
    compute_neighbor_r2,
    compute_type_purity,
)


@pytest.fixture(scope="module")
def sorted_types():
    """Four types without a batch effect, each with markers that the other types barely express."""
    adata = simulate_adata(800, n_genes=400, n_types=4, composition=(1, 1, 1, 1), batch_effect=0)
    marker_types = adata.var["marker_of"].cat.codes.to_numpy()
    cell_types = adata.obs["cell_type"].cat.codes.to_numpy()
    is_silenced = (marker_types >= 0) & (marker_types != cell_types[:, None])
    capture_rates = np.where(is_silenced, 0.01, 1)
    counts = np.random.default_rng(0).binomial(adata.X.toarray().astype(int), capture_rates)
    adata.X = sp.csr_matrix(counts, dtype=np.float32)
    run_integration(adata, "uncorrected")
    return adata


@pytest.mark.slow
def test_mnnet_mixes_species_with_species_specific_markers(rng):
    batches = np.repeat([0, 1], 700)
    types = rng.integers(6, size=1400)
    conserved = rng.normal(0, 1.5, (6, 50))
    species_specific = rng.normal(0, 1.6, (2, 6, 50))
    shifts = rng.normal(0, 1.5, (2, 50))
    points = conserved[types] + species_specific[batches, types] + shifts[batches]
    adata = build_adata(points + rng.normal(size=points.shape), batches, types)
    result = run_integration(adata, use_rep="points")
    assert compute_min_type_mixing(result.embedding, adata.obs) > 0.8
    assert compute_type_purity(result, adata) > 0.98


@pytest.mark.slow
def test_mnnet_mixes_type_with_much_stronger_response(rng):
    batches = np.repeat([0, 1], 700)
    types = rng.integers(5, size=1400)
    responses = rng.normal(0, 0.5, 50) + rng.normal(0, 0.1, (5, 50))
    responses[0] += rng.normal(0, 1.7, 50)
    points = rng.normal(0, 1.5, (5, 50))[types] + batches[:, None] * responses[types]
    adata = build_adata(points + rng.normal(size=points.shape), batches, types)
    result = run_integration(adata, use_rep="points")
    assert compute_min_type_mixing(result.embedding, adata.obs) > 0.8
    assert compute_type_purity(result, adata) > 0.98


@pytest.mark.slow
def test_mnnet_mixes_root_of_batch_specific_branches(rng):
    batches = np.repeat([0, 1], 600)
    types = rng.integers(3, size=1200)
    branches = rng.random((1200, 1)) * rng.normal(0, 2, (2, 50))[batches] * (types == 0)[:, None]
    points = rng.normal(0, 1.5, (3, 50))[types] + rng.normal(0, 0.4, (2, 50))[batches] + branches
    adata = build_adata(points + rng.normal(size=points.shape), batches, types)
    result = run_integration(adata, use_rep="points")
    is_root = np.linalg.norm(branches, axis=1) < 4  # cells further out have no counterpart
    assert compute_min_type_mixing(result.embedding[is_root], adata.obs[is_root]) > 0.6
    assert compute_type_purity(result, adata) > 0.98


@pytest.mark.slow
def test_mnnet_improves_purity_of_many_20_cell_batches():
    adata = simulate_adata(*[20] * 80, n_genes=400, n_types=8, depth=200, batch_effect=0.25)
    result = run_integration(adata)
    uncorrected = run_integration(adata, "uncorrected")
    assert result.cautions == []
    assert compute_type_purity(result, adata) > 1.03 * compute_type_purity(uncorrected, adata)


@pytest.mark.slow
def test_mnnet_mixes_small_single_type_batches_within_type(rng):
    batches = np.repeat(np.arange(9), 80)
    types = batches % 3
    points = rng.normal(0, 3, (3, 30))[types] + rng.normal(0, 0.5, (9, 30))[batches]
    adata = build_adata(points + rng.normal(size=points.shape), batches, types)
    result = run_integration(adata, use_rep="points")
    assert compute_min_type_mixing(result.embedding, adata.obs) > 0.9
    assert compute_type_purity(result, adata) == 1
    assert "were not corrected against each other" in result.cautions[0]


@pytest.mark.slow
@pytest.mark.parametrize("use_rep", [None, "X_uncorrected"])
@pytest.mark.parametrize("design", ["one type per batch", "one type against the rest"])
def test_mnnet_merges_sorted_types_only_without_keep_unshared(sorted_types, design, use_rep):
    adata = sorted_types.copy()
    types = adata.obs["cell_type"]
    adata.obs["batch"] = types if design == "one type per batch" else types == "type 1"
    with pytest.warns(mnnlab.MnnlabWarning, match="keep_unshared=False"):
        result = mnnlab.integrate(adata, batch_key="batch", use_rep=use_rep)
    assert compute_type_purity(result, adata) > 0.99
    merged = run_integration(adata, use_rep=use_rep, keep_unshared=False)
    assert compute_mixing(merged, adata.obs["batch"]) > 0.5


def test_mnnet_does_not_superpose_halves_of_continuum(rng):
    positions = rng.normal(0, 3, 1000)
    points = rng.normal(size=(1000, 30)) + positions[:, None] * np.eye(30)[0]
    adata = build_adata(points, positions > 0, positions > 0)
    result = run_integration(adata, use_rep="points")
    np.testing.assert_allclose(result.embedding, points, atol=1e-5)
    assert "keep_unshared=False" in result.cautions[0]


@pytest.mark.slow
def test_mnnet_aligns_single_type_batches_unless_shifted_along_their_variation(rng):
    batches = np.repeat([0, 0, 1, 2], 400)
    types = np.repeat([0, 1, 0, 1], 400)
    points = rng.normal(size=(1600, 20)) * [3, *[1] * 19]  # axis 0 has most within-type variance
    points[:, 1] += 40 * types

    orthogonal = build_adata(points.copy(), batches, types)
    orthogonal.obsm["points"][:, 2] += 3 * (batches > 0)
    result = run_integration(orthogonal, use_rep="points")
    assert compute_min_type_mixing(result.embedding, orthogonal.obs) > 0.8
    assert result.cautions == []

    parallel = build_adata(points.copy(), batches, types)
    parallel.obsm["points"][:, 0] += 9 * (batches > 0)
    assert "keep_unshared=False" in run_integration(parallel, use_rep="points").cautions[0]


def test_mnnet_preserves_order_of_overlapping_stages(rng):
    stages = rng.random(2000)
    days = pd.qcut(stages + rng.normal(0, 0.1, 2000), 5, labels=False)
    arc = np.stack([np.cos(2 * stages), np.sin(2 * stages)], axis=1) @ rng.normal(0, 2, (2, 40))
    points = arc + rng.normal(0, 0.4, (5, 40))[days] + rng.normal(size=arc.shape)
    result = run_integration(build_adata(points, days, days), use_rep="points")
    assert compute_neighbor_r2(result, stages) > 0.85


@pytest.mark.slow
def test_mnnet_mixes_interneurons_across_technologies_and_is_recommended():
    adata = mnnlab.read(get_dataset_path("cortex_interneurons.h5ad"))
    result = run_integration(adata)
    assert compute_min_type_mixing(result.embedding, adata.obs) > 0.7
    assert compute_type_purity(result, adata) > 0.85
    assert mnnlab.recommend(adata, batch_key="batch").index[0] == "X_mnnet"


@pytest.mark.slow
def test_mnnet_preserves_gradients_in_deep_data_of_varying_depth(rng):
    programs = rng.lognormal(0, 1.5, 1500) * rng.lognormal(0, 0.35, (3, 1500))
    proportions = rng.dirichlet([1, 1, 1], 600)
    batches = np.repeat([0, 1], 300)
    rates = proportions @ programs * rng.lognormal(0, 0.3, (2, 1500))[batches]
    depths = rng.choice([1000, 3000, 10_000, 30_000], (600, 1))
    rates *= depths / rates.sum(axis=1, keepdims=True)
    counts = rng.poisson(rates).astype(np.float32)
    adata = ad.AnnData(counts, build_obs(batches, proportions.argmax(axis=1)))

    def compute_within_batch_r2(result):
        predicted = np.empty_like(proportions)
        for rows in np.split(np.arange(600), 2):
            predicted[rows] = proportions[rows][find_neighbors(result.embedding[rows])].mean(axis=1)
        return 1 - np.square(predicted - proportions).mean() / proportions.var()

    result = run_integration(adata)
    uncorrected = run_integration(adata, "uncorrected")
    assert compute_within_batch_r2(result) > compute_within_batch_r2(uncorrected) - 0.02
    assert compute_mixing(result, adata.obs["batch"]) > 0.8


@pytest.mark.slow
def test_mnnet_is_invariant_to_random_split_of_batch():
    adata = simulate_adata(500, 400, 300, n_genes=900)
    original = run_integration(adata, n_genes=300)
    expected = original.expression().X
    is_split_off = (adata.obs["batch"] == "batch 1") & (np.arange(adata.n_obs) % 2 == 0)
    adata.obs["batch"] = adata.obs["batch"].astype(str).mask(is_split_off, "half")
    split = run_integration(adata, n_genes=300)
    assert compute_neighbor_overlap(find_neighbors(original), find_neighbors(split)) > 0.97
    np.testing.assert_allclose(split.expression().X, expected, atol=0.05)
    assert split.cautions == []


@pytest.mark.slow
def test_mnnet_expression_preserves_zeros_and_markers_of_unshared_type():
    composition = ((1, 1, 1), (0, 1, 1))
    adata = simulate_adata(350, 300, n_genes=300, n_types=3, composition=composition, depth=600)
    corrected = run_integration(adata).expression().to_df()
    uncorrected = run_integration(adata, "uncorrected").expression().to_df()
    np.testing.assert_array_equal(corrected > 0, adata.X.toarray() > 0)
    assert corrected.min(axis=None) == 0
    is_marker = adata.var["marker_of"] == "type 1"
    is_unshared = adata.obs["cell_type"] == "type 1"

    def compute_marker_contrast(table):
        markers = table.loc[:, is_marker]
        return markers[is_unshared].mean(axis=None) - markers[~is_unshared].mean(axis=None)

    expected = compute_marker_contrast(uncorrected)
    assert compute_marker_contrast(corrected) == pytest.approx(expected, rel=0.15)


@pytest.mark.slow
def test_mnnet_expression_shifts_scaled_values():
    adata = simulate_adata(300, 300, n_genes=200)
    batches = adata.obs["batch"]
    log_values = run_integration(adata, "uncorrected").expression().X
    adata.X = (log_values - log_values.mean(axis=0)) / log_values.std(axis=0)
    corrected = run_integration(adata).expression().to_df()
    initial_difference = compute_batch_difference(adata.to_df(), batches)
    assert compute_batch_difference(corrected, batches) < 0.25 * initial_difference


@pytest.mark.slow
def test_mnnet_mixes_human_and_mouse_beta_cells():
    adata = mnnlab.read(get_dataset_path("pancreas_human_mouse.h5ad"))
    result = run_integration(adata)
    is_beta = (adata.obs["cell_type"] == "beta").to_numpy()
    assert compute_mixing(result.embedding[is_beta], adata.obs["batch"][is_beta]) > 0.7
    assert compute_neighbor_purity(result, adata.obs["cell_type"])[is_beta].mean() > 0.95


@pytest.mark.slow
def test_mnnet_matches_identically_arranged_types_across_large_displacement():
    adata = mnnlab.datasets.simulate_gaussian((500, 500), n_genes=300)
    result = run_integration(adata)
    assert compute_min_type_mixing(result.embedding, adata.obs) > 0.7
    assert compute_type_purity(result, adata) > 0.9
