import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.datasets import make_blobs
from sklearn.manifold import trustworthiness
from sklearn.metrics import silhouette_score

from mnnlab.core.umap import _sample_edges, embed_points
from tests.helpers import FIXTURES, compute_neighbor_overlap, find_neighbors


def test_embed_points_preserves_neighbors_and_keeps_hubs_in_their_cluster(rng):
    points, labels = make_blobs(900, 50, centers=5, cluster_std=2, random_state=0)
    # A centroid is a hub: a neighbor of most points in its cluster.
    points[:5] = [points[labels == label].mean(0) for label in labels[:5]]
    coordinates = embed_points(torch.tensor(points).float(), rng).numpy()
    assert trustworthiness(points, coordinates, n_neighbors=15) > 0.92
    assert silhouette_score(coordinates, labels) > 0.7
    for label in range(5):
        cluster = coordinates[labels == label]
        assert np.linalg.norm(cluster - np.median(cluster, 0), axis=1).max() < 5


def test_sample_edges_follows_the_weights_and_keeps_an_isolated_cell():
    weights = np.array([[0, 3, 1, 0], [3, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]], np.float32)
    tails = _sample_edges(sp.csr_array(weights)).reshape(-1, 4)
    actual = [np.bincount(column, minlength=4) / len(tails) for column in tails.T]
    np.testing.assert_allclose(
        actual, [[0, 0.75, 0.25, 0], [1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]]
    )


@pytest.mark.slow
def test_embed_points_preserves_neighbors_as_well_as_umap_learn(rng):
    with np.load(FIXTURES / "umap_learn.npz") as recorded:
        points = recorded["points"].astype(np.float32)
        expected = recorded["coordinates"]
    neighbors = find_neighbors(points, 15)

    def compute_trustworthiness(coordinates):
        return trustworthiness(points, coordinates, n_neighbors=15)

    def compute_overlap(coordinates):
        return compute_neighbor_overlap(neighbors, find_neighbors(coordinates, 15))

    actual = embed_points(torch.tensor(points), rng).numpy()
    assert compute_trustworthiness(actual) > compute_trustworthiness(expected) - 0.02
    assert compute_overlap(actual) > compute_overlap(expected) - 0.02
