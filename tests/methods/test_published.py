"""Behavior that is specific to each published method."""

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
import torch
from sklearn.metrics import adjusted_rand_score

import mnnlab
from mnnlab.core.knn import find_knn
from mnnlab.core.networks import (
    EarlyStopping,
    PReLU,
    build_deepmnn_network,
    compute_residual_update,
)
from mnnlab.methods import deepmnn, ismnn, mmd_resnet, scgen
from tests.helpers import (
    FIXTURES,
    compute_mixing,
    run_integration,
    simulate_adata,
    simulate_unshared_types,
)


def test_seurat_agrees_with_r_seurat_5():
    """Compare with the fixture that benchmarks/against_r_seurat.py writes."""
    with np.load(FIXTURES / "r_seurat.npz") as archive:
        expected = dict(archive)
    in_reference = expected["in_first"]
    adata = ad.AnnData(expected["counts"], {"batch": in_reference})
    result = run_integration(adata, "seurat", label_key=None)
    actual_anchors = set(map(tuple, result.pairs))
    expected_anchors = set(map(tuple, expected["anchors"]))
    n_common_anchors = len(actual_anchors & expected_anchors)
    assert n_common_anchors >= 0.95 * max(len(actual_anchors), len(expected_anchors))
    corrected = result.expression().X
    corrections = corrected - run_integration(adata, "uncorrected", label_key=None).expression().X
    assert not corrections[in_reference].any()
    correlation = np.corrcoef(corrections[~in_reference].ravel(), expected["vectors"].ravel())[0, 1]
    assert correlation >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [("seurat", {"max_batch_cells": 200}), ("deepmnn", {"max_cells": 200, "epochs": 60})],
)
def test_integrate_corrects_cells_outside_training_sample(method, options):
    adata = simulate_adata(400, 400)
    result = run_integration(adata, method, **options)
    unpaired_rows = np.setdiff1d(np.arange(800), result.pairs)
    assert len(unpaired_rows) >= 400
    batches = adata.obs["batch"].iloc[unpaired_rows]
    assert compute_mixing(result.embedding[unpaired_rows], batches) > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ismnn", "smnn", "smnnet"])
def test_supervised_methods_pair_only_within_shared_types(method):
    adata = simulate_unshared_types()
    pair_types = adata.obs["cell_type"].to_numpy()[run_integration(adata, method).pairs]
    assert set(pair_types.ravel()) == {"type 3", "type 4"}
    assert (pair_types[:, 0] == pair_types[:, 1]).all()


@pytest.mark.parametrize(
    ("stopping", "expected_n_rounds", "expected_best_round"),
    [("first_rise", 3, 1), ("extra", 5, 3), ("fixed", 7, 6)],
)
def test_ismnn_applies_stopping_rule(stopping, expected_n_rounds, expected_best_round):
    f_statistics = [9.0, 5, 6, 4, 7, 8, 1]
    options = ismnn.IsmnnOptions(stopping=stopping)
    stopping_rounds = [
        n_rounds for n_rounds in range(1, 8) if ismnn.should_stop(f_statistics[:n_rounds], options)
    ]
    assert min(stopping_rounds, default=7) == expected_n_rounds
    assert ismnn.find_best_round(f_statistics[:expected_n_rounds]) == expected_best_round


@pytest.mark.slow
def test_ismnn_returns_round_with_lowest_f_statistic():
    adata = simulate_adata(150, 130)
    result = run_integration(adata, "ismnn", stopping="fixed", rounds=4)
    history = result.history
    assert history["pairs"].nunique() > 1
    assert result.pairs_by_round.groupby("round").size().tolist() == history["pairs"].tolist()
    assert len(result.pairs) == history["pairs"][history["F"].idxmin()]
    scores = mnnlab.score(adata, batch_key="batch", label_key="cell_type", embeddings="X_ismnn")
    assert scores["manova_f"].item() == pytest.approx(history["F"].min(), rel=0.01)
    assert run_integration(adata, "ismnn", f_space="umap").history["F"][0] != history["F"][0]


def test_ismnn_fills_scattered_missing_labels_but_not_unlabeled_type():
    adata = simulate_adata(200, 180)
    cell_types = adata.obs["cell_type"]
    is_unlabeled = (cell_types == "type 3").to_numpy() | (np.arange(adata.n_obs) % 2 == 0)
    adata.obs["partial"] = cell_types.mask(is_unlabeled)
    filled_pairs = run_integration(adata, "ismnn", label_key="partial", fill_labels=True).pairs
    unfilled_pairs = run_integration(adata, "ismnn", label_key="partial", fill_labels=False).pairs
    assert is_unlabeled[filled_pairs].any()
    assert not is_unlabeled[unfilled_pairs].any()
    assert (cell_types.to_numpy()[filled_pairs] == "type 3").mean() < 0.06


def test_ismnn_filters_anchors_of_type_that_is_rare_in_one_batch():
    adata = simulate_adata(900, 300, composition=((1, 20, 20), (20, 1, 1)))
    is_rare = (adata.obs["cell_type"] == "type 1").to_numpy()
    assert is_rare[:900].sum() < 50
    unfiltered_pairs = run_integration(adata, "ismnn", rounds=1, k_filter=0).pairs
    filtered_pairs = run_integration(adata, "ismnn", rounds=1, k_filter=50).pairs
    assert is_rare[filtered_pairs[:, 0]].sum() < is_rare[unfiltered_pairs[:, 0]].sum()


def test_smnn_pairs_unlabeled_cells_only_on_request():
    adata = simulate_adata()
    is_unlabeled = (adata.obs["cell_type"] == "type 1").to_numpy()
    adata.obs["cell_type"] = adata.obs["cell_type"].mask(is_unlabeled)
    assert not is_unlabeled[run_integration(adata, "smnn").pairs].any()
    assert is_unlabeled[run_integration(adata, "smnn", pair_unlabelled=True).pairs].any()


def test_deepmnn_builds_and_trains_published_architecture():
    layers = [layer for block in build_deepmnn_network(10, 20) for layer in block]
    assert [type(layer).__name__ for layer in layers] == ["Linear", "BatchNorm1d", "PReLU"] * 4
    assert [layer.out_features for layer in layers[::3]] == [20, 10, 20, 10]
    result = run_integration(simulate_adata(), "deepmnn", network="paper", loss="paper", epochs=50)
    losses = result.history["loss"]
    assert losses.iloc[-1] < losses[0] / 2


@pytest.mark.parametrize(("loss_name", "expected"), [("paper", [5, 10]), ("released", [3.5, 7])])
def test_compute_losses_matches_formula(loss_name, expected):
    pair_differences = torch.tensor([[3.0, 4]])
    updates = torch.tensor([[3.0, 4], [0, 0]])
    pair_counts = torch.tensor([2.0, 1])
    actual = deepmnn.compute_losses(pair_differences, updates, pair_counts, loss_name)
    assert list(map(float, actual)) == expected


@pytest.mark.parametrize(("is_pooled", "expected"), [(False, [[0, 1], [1, 2]]), (True, [[0, 1]])])
def test_find_cross_batch_pairs_misses_distant_batch_only_when_pooled(is_pooled, expected):
    points = torch.tensor([[0.0], [0.1], [5]])
    actual = deepmnn.find_cross_batch_pairs(points, torch.arange(3), 1, is_pooled, find_knn)
    assert actual.tolist() == expected


def test_deepmnn_rejects_genes_that_it_cannot_correct():
    adata = simulate_adata()
    with pytest.raises(mnnlab.InputError, match="only the variable genes"):
        run_integration(adata, "deepmnn", n_genes=50).expression(adata.var_names)


def test_prelu_gradients_match_torch():
    inputs = torch.randn(20, 6, requires_grad=True)

    def compute_gradients(layer):
        return torch.autograd.grad(layer(inputs).sin().sum(), [inputs, layer.weight])

    torch.testing.assert_close(compute_gradients(PReLU()), compute_gradients(torch.nn.PReLU()))


def test_compute_residual_update_equals_output_minus_input():
    inputs = torch.randn(20, 6)
    network = build_deepmnn_network(6, 4)
    torch.testing.assert_close(compute_residual_update(network, inputs), network(inputs) - inputs)


def test_early_stopping_ignores_improvements_below_min_delta():
    early_stopping = EarlyStopping(patience=2, min_delta=0.1)
    actual = [early_stopping.should_stop(loss) for loss in (5, 4, 3.95, 3.92)]
    assert actual == [False, False, False, True]


def test_compute_mean_kernel_matches_formula(rng):
    first, second = torch.tensor(rng.normal(size=(2, 30, 3)))
    squared_distances = torch.cdist(first, second).square()
    expected = sum(3 * torch.exp(-squared_distances / width**2).mean() for width in (1, 2, 4))
    actual = mmd_resnet.compute_mean_kernel(first, second, 2)
    assert float(actual) == pytest.approx(float(expected))


def test_shift_to_reference_batches_moves_each_type_to_its_largest_batch():
    latent = torch.tensor([[0.0], [2], [10], [5], [20], [22], [7]])
    batch_codes = torch.tensor([0, 0, 1, 0, 1, 1, 1])
    type_codes = torch.tensor([0, 0, 0, 1, 1, 1, 2])
    actual, _ = scgen.shift_to_reference_batches(latent, batch_codes, type_codes)
    assert actual.flatten().tolist() == [0, 2, 1, 21, 20, 22, 7]


def test_bbknn_graph_can_be_clustered_by_scanpy():
    adata = simulate_adata()
    run_integration(adata, "bbknn")
    graph_key = "obsp.bbknn_connectivities"
    sc.tl.leiden(adata, resolution=0.5, use=graph_key, flavor="igraph", n_iterations=2)
    assert adjusted_rand_score(adata.obs["leiden"], adata.obs["cell_type"]) > 0.8


def test_scanorama_returns_100_dimensions_by_default():
    assert run_integration(simulate_adata(), "scanorama").embedding.shape[1] == 100


def test_bbknn_uses_first_n_pcs_columns_of_embedding(rng):
    adata = simulate_adata()
    adata.obsm["wide"] = rng.normal(size=(adata.n_obs, 80))
    adata.obsm["narrow"] = adata.obsm["wide"][:, :50]
    actual = run_integration(adata, "bbknn", use_rep="wide").graph
    expected = run_integration(adata, "bbknn", use_rep="narrow").graph
    assert (actual != expected).nnz == 0
