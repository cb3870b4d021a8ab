"""Compare the optimized correction numerics with naive implementations of their formulas."""

import numpy as np
import pytest
import torch

from mnnlab.core.pairs import find_mnn_pairs
from mnnlab.core.smoothing import Smoother, compute_variance_scaling
from mnnlab.methods.mnnet.shifts import PairGraph, solve_batch_shifts
from mnnlab.methods.seurat.merge import compute_anchor_weights, iter_merge_order


@pytest.fixture
def reference(rng):
    return torch.tensor(rng.normal(0, 1, (40, 4))).float()


@pytest.fixture
def target(rng, reference):
    return torch.tensor(rng.normal(1, 1, (30, reference.shape[1]))).float()


def project_on_line(points, origin, direction, sigma):
    """Return the offsets of `points` along the line, and Gaussian weights of their distances."""
    offsets = (points - origin) @ direction
    residuals = points - origin - offsets[:, None] * direction
    return offsets, torch.exp(-residuals.square().sum(1) / sigma)


def test_smoother_matches_naive_formula(reference, target):
    pairs = find_mnn_pairs(reference, target, 5)
    paired_rows = pairs[:, 1].unique()
    pair_vectors = torch.stack(
        [(reference[pairs[pairs[:, 1] == row, 0]] - target[row]).mean(0) for row in paired_rows]
    )
    kernel = torch.exp(-(target[:, None] - target[paired_rows]).square().sum(2) / 2)
    weights = kernel / kernel[paired_rows].sum(1)
    expected = weights / weights.sum(1, keepdim=True) @ pair_vectors

    actual = Smoother.from_pairs(target, pairs, 2).compute_corrections(reference, target)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_compute_variance_scaling_matches_naive_formula(reference, target, rng):
    vectors = torch.tensor(rng.normal(-0.2, 0.1, target.shape)).float()
    expected = []
    for cell, vector in zip(target, vectors, strict=True):
        direction = vector / vector.norm()
        offsets, weights = project_on_line(target, cell, direction, 3)
        quantile = weights[offsets <= 0].sum() / weights.sum()
        offsets, weights = project_on_line(reference, cell, direction, 3)
        cumulative_weights = weights[offsets.argsort()].cumsum(0) / weights.sum()
        required_length = offsets.sort().values[cumulative_weights >= quantile - 1e-6][0]
        expected.append(max(1, required_length / vector.norm()))
    assert max(expected) > 2

    actual = compute_variance_scaling(reference, target, vectors, 3)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    assert (compute_variance_scaling(reference, target, 0 * vectors, 3) == 1).all()


def test_compute_anchor_weights_takes_anchors_of_nearest_cells_first(reference, rng):
    anchor_rows = torch.tensor(rng.integers(20, size=45))
    scores = torch.tensor(rng.random(45)).float()
    actual_anchors, actual_weights = compute_anchor_weights(reference, anchor_rows, scores, 8, 1.0)
    for cell, point in enumerate(reference):
        distances = (reference - point).norm(dim=1)
        nearest_rows = sorted(anchor_rows.unique().tolist(), key=distances.__getitem__)[:8]
        anchors = [
            index for row in nearest_rows for index in range(45) if anchor_rows[index] == row
        ]
        anchors = anchors[:8]
        proximities = 1 - distances[anchor_rows[anchors]] / distances[nearest_rows[-1]]
        weights = 1 - torch.exp(-proximities * scores[anchors] / 4)
        assert actual_anchors[cell].tolist() == anchors
        np.testing.assert_allclose(actual_weights[cell], weights / weights.sum(), atol=1e-3)


def test_iter_merge_order_starts_with_most_similar_and_skips_unanchored_batches():
    anchor_counts = np.array([[0, 5, 0, 0], [5, 0, 40, 0], [0, 40, 0, 0], [0, 0, 0, 0]])
    actual = list(iter_merge_order(anchor_counts, np.array([100, 80, 60, 10])))
    assert actual == [([1], [2]), ([1, 2], [0])]


def test_solve_batch_shifts_aligns_pairs_with_zero_mean_shift():
    pairs = torch.tensor([[0, 1], [1, 2]])
    values = torch.tensor([[0.0], [3], [9], [50]])
    graph = PairGraph(pairs, torch.ones(2), torch.arange(4))
    shifts = solve_batch_shifts(graph, torch.ones(4, 2), torch.full((4, 2), 1e-4), values)
    np.testing.assert_allclose(shifts[:, 0, 0], [4, 1, -5, 0], atol=1e-2)
