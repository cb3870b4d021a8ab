"""Clusters of all cells, the multilevel optimizer, and subclusters of one lineage."""

from unittest.mock import Mock

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

import mnnlab
from mnnlab.core import clusters, graph, leiden, self_neighbors
from tests.helpers import get_dataset_path, run_integration


def make_adata(points, **columns):
    obs = pd.DataFrame(columns, index=np.arange(len(points)).astype(str))
    return ad.AnnData(obs=obs, obsm={"X_pca": points.astype(np.float32)})


def find_neighbors(points):
    return NearestNeighbors(n_neighbors=20).fit(points).kneighbors(points, return_distance=False)


def compute_modularity(adjacency, codes):
    edges = sp.triu(adjacency, k=1).tocoo()
    source_codes = codes[edges.row]
    target_codes = codes[edges.col]
    volumes = np.bincount(np.r_[source_codes, target_codes], np.tile(edges.data, 2))
    internal_fraction = edges.data[source_codes == target_codes].sum() / edges.data.sum()
    return internal_fraction - np.sum((volumes / volumes.sum()) ** 2)


@pytest.mark.slow
def test_cluster_finds_20_cells_among_32000(rng):
    types = rng.permutation(np.r_[rng.integers(6, size=32_000), np.full(20, 6)])
    adata = make_adata(rng.normal(0, 4, (7, 10))[types] + rng.normal(size=(len(types), 10)))
    mnnlab.cluster(adata, key="X_pca")
    actual = adata.obs["leiden"].cat.codes.to_numpy()
    np.testing.assert_array_equal(actual == actual.max(), types == 6)
    assert adjusted_rand_score(types, actual) > 0.99


def test_shared_neighbor_graph_matches_the_jaccard_index(rng, monkeypatch):
    monkeypatch.setattr(graph, "_BLOCK_ROWS", 64)
    neighbors = find_neighbors(rng.normal(size=(150, 3)))
    sets = list(map(set, neighbors))
    expected = np.array([[len(a & b) / len(a | b) for a in sets] for b in sets])
    np.fill_diagonal(expected, 0)
    actual = graph.build_shared_neighbor_graph(neighbors).toarray()
    np.testing.assert_allclose(actual, expected * (expected >= 1 / 15), rtol=1e-6)


def test_shared_neighbor_graph_is_linear_when_all_cells_have_the_same_neighbors():
    actual = graph.build_shared_neighbor_graph(np.tile(np.arange(20), (3000, 1)))
    assert 3000 < actual.nnz <= 3000 * graph._MAX_IN_DEGREE


@pytest.mark.slow
def test_multilevel_clustering_is_deterministic_and_reaches_leidens_modularity(rng, monkeypatch):
    """A continuum is the hard case: coarse groups can straddle every boundary."""
    adjacency = graph.build_shared_neighbor_graph(find_neighbors(rng.normal(size=(4000, 6))))
    monkeypatch.setattr(leiden, "MAX_LEIDEN_NODES", 4000)
    expected = compute_modularity(adjacency, leiden.cluster_graph(adjacency, 1, 0))
    monkeypatch.setattr(leiden, "MAX_LEIDEN_NODES", 1000)
    monkeypatch.setattr(graph, "_BLOCK_ROWS", 1500)
    actual = leiden.cluster_graph(adjacency, 1, 0)
    assert compute_modularity(adjacency, actual) > expected - 0.015
    np.testing.assert_array_equal(actual, leiden.cluster_graph(adjacency, 1, 0))


def test_multilevel_clustering_keeps_a_weakly_attached_clique_apart(rng, monkeypatch):
    monkeypatch.setattr(leiden, "MAX_LEIDEN_NODES", 10)
    population = graph.build_shared_neighbor_graph(find_neighbors(rng.normal(size=(500, 6))))
    adjacency = sp.lil_array(sp.block_diag([np.ones((12, 12)), population]))
    adjacency[0, 12] = adjacency[12, 0] = 0.1
    actual = leiden.cluster_graph(adjacency.tocsr(), 0.5, 0)
    np.testing.assert_array_equal(actual == actual[0], np.arange(512) < 12)


def test_cluster_and_umap_share_one_search_until_the_embedding_changes(rng, monkeypatch):
    search = Mock(wraps=self_neighbors.find_approximate_knn)
    monkeypatch.setattr(self_neighbors, "find_approximate_knn", search)
    adata = make_adata(rng.normal(size=(61, 5)))
    mnnlab.cluster(adata, key="X_pca")
    mnnlab.umap(adata, key="X_pca")
    assert search.call_count == 1
    adata.obsm["X_pca"][0] += 1
    mnnlab.cluster(adata, key="X_pca")
    assert search.call_count == 2


def test_merge_fragments_joins_the_nearest_larger_cluster():
    codes = np.repeat([0, 1, 2, 3], [4, 4, 2, 1])
    neighbors = np.column_stack([np.arange(11), np.full(11, 9), np.full(11, 4), np.full(11, 0)])
    actual = clusters._merge_fragments(codes, neighbors)
    np.testing.assert_array_equal(actual, np.repeat([1, 0], [4, 7]))


def test_cluster_graph_leaves_isolated_nodes_apart(monkeypatch):
    monkeypatch.setattr(leiden, "MAX_LEIDEN_NODES", 10)
    assert len(set(leiden.cluster_graph(sp.eye_array(50, format="csr"), 1, 0))) == 50


def test_cluster_within_separates_subtypes_that_noise_dimensions_hide(rng):
    subtypes = np.arange(400) % 2
    points = rng.normal(size=(400, 100))
    points[:, 0] += 3.5 * subtypes
    adata = make_adata(points, batch="one", lineage="T")
    run_integration(adata, use_rep="X_pca", label_key=None)
    mnnlab.cluster(adata, within={"lineage": "T"})
    assert adjusted_rand_score(subtypes, adata.obs["leiden"]) > 0.5


@pytest.mark.parametrize("points", [torch.arange(30.0)[:, None], torch.ones(30, 4)])
def test_subtract_noise_variance_keeps_degenerate_embeddings_distinct_and_finite(points):
    actual = clusters.subtract_noise_variance(points)
    assert actual.isfinite().all()
    assert len(actual.unique(dim=0)) == len(points.unique(dim=0))


@pytest.mark.slow
def test_cluster_within_separates_nk_cells_from_cd8_t_cells():
    adata = mnnlab.read(get_dataset_path("pbmc3k.h5ad"))
    adata = adata[adata.obs["cell_type"].isin(["NK", "CD8 T", "B"])].copy()
    run_integration(adata)
    mnnlab.cluster(adata, within={"cell_type": ["NK", "CD8 T"]})
    counts = pd.crosstab(adata.obs["leiden"], adata.obs["cell_type"])
    assert counts.max(axis=1).sum() > 0.9 * adata.n_obs


def test_cluster_graph_separates_small_populations_below_the_resolution_limit():
    clique = sp.csr_array(np.ones((20, 20)))
    adjacency = sp.lil_array(sp.block_diag([clique] * 300))
    for index in range(8):
        adjacency[index, 20 + index] = adjacency[20 + index, index] = 1
    actual = leiden.cluster_graph(adjacency.tocsr(), 0.5, 0)
    assert len(set(actual[:20])) == len(set(actual[20:40])) == 1
    assert actual[0] != actual[20]
