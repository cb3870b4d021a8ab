"""The steps that mnnet needs on whole studies: second-pass basis, mean alignment and output map."""

import numpy as np
import pytest
import torch

import mnnlab
from mnnlab.methods.mnnet.output import fit_output_map
from mnnlab.methods.mnnet.stages import fit_stage_shrinkage
from tests.helpers import (
    FIXTURES,
    compute_mixing,
    get_dataset_path,
    run_integration,
    simulate_adata,
)
from tests.methods.mnnet_helpers import build_adata, compute_neighbor_r2, compute_type_purity


def test_fit_basis_finds_markers_outside_variable_genes():
    adata = simulate_adata(500, 500, n_genes=600, n_types=6)
    result = run_integration(adata, n_genes=40)
    is_marker = adata.var["marker_of"].notna().to_numpy()
    selected_genes = result.fit.fitted["projection"]["genes"]
    assert len(selected_genes) == 60
    assert is_marker[selected_genes].mean() > 0.95
    assert is_marker[selected_genes].sum() > is_marker[result.fit.basis["genes"]].sum()


@pytest.mark.slow
def test_extend_network_mixes_types_when_sketch_is_too_small(rng, monkeypatch):
    batches = np.repeat(np.arange(10), 1000)
    types = rng.integers(16, size=len(batches))
    effects = rng.normal(0, 0.5, (10, 16, 20))
    points = rng.normal(0, 2, (16, 20))[types] + effects[batches, types]
    adata = build_adata(points + rng.normal(size=points.shape), batches, types)
    result = run_integration(adata, use_rep="points", sketch_size=1500)
    assert compute_type_purity(result, adata) > 0.99
    mixing = compute_mixing(result, adata.obs["batch"])
    monkeypatch.setattr("mnnlab.methods.mnnet.alignment._BLOCK_COUNT", 0)
    unaligned = run_integration(adata, use_rep="points", sketch_size=1500)
    assert mixing > max(0.95, compute_mixing(unaligned, adata.obs["batch"]) + 0.05)


def test_mnnet_corrects_cells_outside_training_sample(monkeypatch):
    monkeypatch.setattr("mnnlab.methods.mnnet.method._TRAINING_CELLS", 600)
    adata = simulate_adata(900, 800, n_genes=200)
    result = run_integration(adata)
    assert "sketch" in result.notes[0]
    assert compute_mixing(result, adata.obs["batch"]) > 0.85
    assert compute_type_purity(result, adata) > 0.98


@pytest.mark.slow
def test_fit_filter_attenuates_noise_less_with_more_cells(rng):
    gain_ratios = []
    for n_cells in (1000, 20_000):
        batches = rng.integers(2, size=n_cells)
        types = rng.integers(3, size=n_cells)
        points = 6 * np.eye(12)[types] + batches[:, None] + rng.normal(size=(n_cells, 12))
        adata = build_adata(points, batches, types)
        result = run_integration(adata, use_rep="points", sketch_size=1000)
        gains = np.linalg.svdvals(result.fit.fitted["filter"])
        gain_ratios.append(gains[-1] / gains[0])
    assert gain_ratios[1] > 1.3 * gain_ratios[0]


def test_fit_output_map_is_invertible(rng):
    points = torch.tensor(rng.normal(3, 2, (200, 5)), dtype=torch.float32)
    filter_matrix = torch.tensor(np.eye(5) + rng.normal(0, 0.2, (5, 5)), dtype=torch.float32)
    batches = torch.zeros(200, dtype=torch.long)
    output_map = fit_output_map(filter_matrix, points, batches, types=None, n_cells=50_000)
    embedding = output_map.transform_points(points)
    assert embedding.norm(dim=1).max() < output_map.radius
    np.testing.assert_allclose(output_map.invert_embedding(embedding), points, atol=1e-3)


def test_fit_output_map_only_centers_without_filter(rng):
    points = torch.tensor(rng.normal(3, 2, (200, 5)), dtype=torch.float32)
    batches = torch.zeros(200, dtype=torch.long)
    output_map = fit_output_map(None, points, batches, types=None, n_cells=50_000)
    expected = points - points.mean(dim=0)
    np.testing.assert_allclose(output_map.transform_points(points), expected, atol=1e-5)


@pytest.mark.parametrize("design", ["stages", "replicates", "sorted types", "two batches"])
def test_fit_stage_shrinkage_reverts_only_stages_of_continuum(rng, design):
    n_batches = 2 if design == "two batches" else 8
    positions = rng.random(2000)
    batches = (positions * n_batches).astype(int)
    if design == "replicates":
        batches = rng.permutation(batches)
    if design == "sorted types":
        positions = positions.round()
    points = rng.normal(size=(2000, 10)) + 30 * positions[:, None] * np.eye(10)[0]
    strata = torch.tensor(batches)
    shrinkage = fit_stage_shrinkage(torch.tensor(points).float(), strata, torch.zeros_like(strata))
    if design == "stages":
        assert shrinkage[0, 0] > 0.7
    else:
        assert shrinkage[0, 0] < 0.05


def test_mnnet_run_of_format_3_supports_expression_and_map_query():
    reference = mnnlab.read(FIXTURES / "version_3" / "reference.h5ad")
    query = mnnlab.read(FIXTURES / "version_3" / "query.h5ad")
    expression = mnnlab.expression(reference, list(reference.var_names))
    np.testing.assert_allclose(expression.X, reference.obsm["expression_then"], atol=1e-4)
    mnnlab.map_query(query, reference, label_key="cell_type")
    expected = query.obsm["mapped_then"]
    assert np.linalg.norm(query.obsm["X_mnnet"] - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.slow
def test_mnnet_mixes_batches_and_separates_fine_hippocampus_types():
    adata = mnnlab.read(get_dataset_path("hippocampus_saunders.h5ad"))
    result = run_integration(adata)
    assert compute_type_purity(result, adata) > 0.96
    assert compute_mixing(result, adata.obs["batch"]) > 0.9


@pytest.mark.slow
def test_mnnet_preserves_order_of_zebrafish_time_course():
    adata = mnnlab.read(get_dataset_path("zebrafish_axial_timecourse.h5ad"))
    time_ranks = adata.obs["time"].astype(float).rank().to_numpy()
    uncorrected = run_integration(adata, "uncorrected", batch_key="sample")
    corrected = run_integration(adata, batch_key="sample")
    initial_r2 = compute_neighbor_r2(uncorrected, time_ranks)
    assert compute_neighbor_r2(corrected, time_ranks) > 0.93 * initial_r2
