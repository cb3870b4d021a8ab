"""Single metrics against scikit-learn and against values computed by hand."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score, silhouette_samples

from mnnlab.metrics.agreement import compute_ari, compute_nmi
from mnnlab.metrics.connectivity import compute_graph_connectivity
from mnnlab.metrics.silhouette import compute_silhouette_widths


@pytest.mark.parametrize(
    ("metric", "reference"),
    [(compute_ari, adjusted_rand_score), (compute_nmi, normalized_mutual_info_score)],
)
def test_compute_ari_and_nmi_match_scikit_learn(rng, metric, reference):
    first_codes = rng.integers(5, size=300)
    second_codes = np.where(rng.random(300) < 0.6, first_codes, rng.integers(7, size=300))
    actual = metric(torch.tensor(first_codes), torch.tensor(second_codes))
    assert actual == pytest.approx(reference(first_codes, second_codes))


def test_compute_silhouette_widths_matches_scikit_learn_on_subsets(rng):
    points, codes = make_blobs(300, 5, centers=4, cluster_std=4, random_state=0)
    codes[0] = 9  # a singleton group
    masks = rng.random((300, 3)) < [1, 0.8, 0.5]
    widths = compute_silhouette_widths(
        torch.tensor(points).float(), torch.tensor(codes), torch.tensor(masks)
    )
    for actual, mask in zip(widths.T.numpy(), masks.T, strict=True):
        expected = silhouette_samples(points[mask], codes[mask])
        np.testing.assert_allclose(actual[mask], expected, atol=1e-3)


def test_compute_graph_connectivity_ignores_edge_direction():
    """Cell 2 has no incoming edge but is connected. Cell 5 links only to the other type."""
    graph = sp.csr_array((np.ones(6), (np.arange(6), [1, 0, 1, 4, 3, 0])), shape=(6, 6))
    actual = compute_graph_connectivity(graph, np.repeat([0, 1], 3))
    assert actual == pytest.approx(np.mean([1, 2 / 3]))
