"""The neighbor graph of all cells, and the approximate search that large data uses."""

import numpy as np
import pytest
import scanpy as sc
import torch
from sklearn.metrics import adjusted_rand_score

import mnnlab
from mnnlab.core import ivf_search, knn
from mnnlab.core.ivf_search import find_approximate_knn
from tests.helpers import run_integration, simulate_adata


@pytest.fixture(scope="module")
def shared_adata():
    return run_integration(simulate_adata(300, 300)).adata


@pytest.fixture
def adata(shared_adata):
    return shared_adata.copy()


def simulate_blobs(rng, sizes, n_dimensions):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    centroids = rng.normal(0, 4, (len(sizes), n_dimensions))[labels]
    return torch.tensor(centroids + rng.normal(size=centroids.shape), dtype=torch.float32)


def test_neighbours_matches_scanpy(adata, monkeypatch):
    def fetch_and_add(counters, index, value):
        counters[index] += value
        return counters[index] - value

    # This numba intrinsic has no Python implementation, and conftest.py disables the compiler.
    monkeypatch.setattr("umap.umap_._atomic_fetch_add_at", fetch_and_add)
    reference = adata.copy()
    sc.pp.neighbors(reference, use="obsm.X_mnnet", transformer="sklearn")
    expected = reference.obsp["connectivities"].toarray()
    mnnlab.neighbours(adata)
    actual = adata.obsp["connectivities"].toarray()
    assert np.abs(actual - expected).sum() < 0.02 * expected.sum()
    sc.tl.leiden(adata, 0.2, flavor="igraph", out="obs.expected")
    mnnlab.cluster(adata, graph="connectivities", resolution=0.2)
    assert adjusted_rand_score(adata.obs["leiden"], adata.obs["expected"]) > 0.95


@pytest.mark.parametrize(
    ("kwargs", "message"), [({"k": 1}, "from 2 to 200"), ({"key_added": "X_mnnet"}, "is taken")]
)
def test_neighbours_rejects_invalid_arguments(adata, kwargs, message):
    with pytest.raises(mnnlab.InputError, match=message):
        mnnlab.neighbours(adata, **kwargs)


def test_cluster_rejects_a_missing_graph(adata):
    with pytest.raises(mnnlab.InputError, match="neighbours first"):
        mnnlab.cluster(adata, graph="connectivities")


def test_cluster_rejects_an_asymmetric_graph(adata):
    mnnlab.neighbours(adata)
    with pytest.raises(mnnlab.InputError, match="not distances"):
        mnnlab.cluster(adata, graph="distances")


@pytest.mark.slow
@pytest.mark.parametrize("n_dimensions", [1, 10, 40])
def test_find_approximate_knn_reaches_its_recall(rng, monkeypatch, n_dimensions):
    monkeypatch.setattr(ivf_search, "_MAX_EXACT_DISTANCES", 1000**2)
    points = simulate_blobs(rng, [5000, 2000, 500, 8], n_dimensions)
    actual = knn.find_knn_excluding_self(points, 20, search=find_approximate_knn)
    expected = knn.find_knn_excluding_self(points, 20)
    assert knn.compute_recall(actual.indices, expected.indices) > 0.93


def test_find_approximate_knn_is_bounded_by_max_candidates(rng, monkeypatch):
    monkeypatch.setattr(ivf_search, "_MAX_EXACT_DISTANCES", 100**2)
    points = simulate_blobs(rng, [3000], 30)
    expected = knn.find_knn(points, points, 10).indices
    bounded = find_approximate_knn(points, points, 10, max_candidates=300).indices
    unbounded = find_approximate_knn(points, points, 10, max_candidates=np.inf).indices
    assert 0.3 < knn.compute_recall(bounded, expected) < 0.8
    assert knn.compute_recall(unbounded, expected) > 0.8


def test_find_approximate_knn_handles_identical_points(monkeypatch):
    monkeypatch.setattr(ivf_search, "_MAX_EXACT_DISTANCES", 100**2)
    actual = knn.find_knn_excluding_self(torch.ones(700, 3), 10, search=find_approximate_knn)
    assert actual.indices.shape == (700, 10)
    assert not actual.distances.any()
