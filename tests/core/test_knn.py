import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from mnnlab.core.annoy_search import find_knn_annoy
from mnnlab.core.bidirectional_knn import find_bidirectional_knn
from mnnlab.core.knn import compute_recall, find_knn, find_knn_excluding_self
from mnnlab.core.pairs import find_mnn_pairs
from mnnlab.core.top_k import select_k_smallest


def draw_points(rng, n_points, n_dimensions=20, offset=0.0):
    return torch.tensor(rng.normal(offset, 1, (n_points, n_dimensions)), dtype=torch.float32)


@pytest.mark.parametrize(
    ("n_reference", "k", "offset"),
    [(50, 5, 0), (3001, 7, 0), (501, 20, 1000), (2 * 32_768 + 3, 9, 0)],
)
def test_find_knn_matches_scikit_learn(rng, n_reference, k, offset):
    query = draw_points(rng, 900, offset=offset)
    reference = draw_points(rng, n_reference, offset=offset)
    model = NearestNeighbors(n_neighbors=k).fit(reference.double())
    expected_distances, expected_indices = model.kneighbors(query.double())
    actual = find_knn(query, reference, k)
    assert (actual.indices.numpy() == expected_indices).mean() > 0.999
    np.testing.assert_allclose(actual.distances, expected_distances, rtol=1e-4)


def test_find_knn_caps_k_at_reference_size(rng):
    assert find_knn(draw_points(rng, 5), draw_points(rng, 3), 20).indices.shape == (5, 3)


def test_find_knn_excluding_self_handles_duplicate_points():
    indices = find_knn_excluding_self(torch.ones(30, 4), 5).indices
    assert indices.shape == (30, 5)
    assert not (indices == torch.arange(30)[:, None]).any()


@pytest.mark.slow
def test_find_knn_annoy_reaches_high_recall(rng):
    query = draw_points(rng, 1500, 12)
    reference = draw_points(rng, 8000, 12)
    expected = find_knn(query, reference, 20)
    actual = find_knn_annoy(query, reference, 20)
    assert 0.9 <= compute_recall(actual.indices, expected.indices) < 1
    assert (actual.distances >= expected.distances - 1e-3).all()


def test_find_mnn_pairs_matches_definition(rng):
    first = draw_points(rng, 80)
    second = draw_points(rng, 60)
    distances = torch.cdist(first, second)
    is_mutual = (distances.argsort(1).argsort(1) < 6) & (distances.argsort(0).argsort(0) < 6)
    assert sorted(find_mnn_pairs(first, second, 6).tolist()) == is_mutual.nonzero().tolist()


def test_select_k_smallest_matches_topk_to_four_digits(rng):
    values = torch.tensor(rng.lognormal(0, 5, (200, 700)), dtype=torch.float32)
    values[:, 3] = 0
    actual, columns = select_k_smallest(values, 30)
    np.testing.assert_allclose(actual, values.topk(30, largest=False).values, rtol=2e-4)
    np.testing.assert_allclose(actual, values.gather(1, columns), rtol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("n_first", "n_second"), [(3, 200), (321, 5), (1001, 2999), (40_000, 700)])
def test_find_bidirectional_knn_returns_distinct_near_neighbors(rng, n_first, n_second):
    # With opposite offsets, zero padding would be nearer than any real neighbor.
    first = draw_points(rng, n_first, offset=1)
    second = draw_points(rng, n_second, offset=-1)
    half_squared_distances = torch.cdist(first, second).square() / 2
    forward, backward = find_bidirectional_knn(first, second, 40)
    for actual, expected in (
        (forward, half_squared_distances),
        (backward, half_squared_distances.T),
    ):
        n_queries, n_reference = expected.shape
        assert actual.indices.shape == (n_queries, min(40, n_reference))
        assert (actual.indices.sort().values.diff() > 0).all()
        np.testing.assert_allclose(actual.distances, expected.gather(1, actual.indices), rtol=2e-3)
        nearest_indices = expected.topk(min(44, n_reference), largest=False).indices
        assert compute_recall(nearest_indices, actual.indices) > 0.97
