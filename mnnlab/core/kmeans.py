"""k-means with greedy k-means++ initialization, vectorized over several initializations."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mnnlab.core.device import make_row_slices, to_float_tensor, to_index_tensor
from mnnlab.core.groups import find_weighted_quantile_indices
from mnnlab.core.top_k import find_row_minima

_RELATIVE_TOLERANCE = 1e-2  # largest centroid update at convergence, over the points' deviation


class KMeansResult(NamedTuple):
    """One clustering per initialization."""

    centroids: Tensor  # (n_init, n_clusters, n_dims)
    labels: Tensor  # (n_init, n_points)


def fit_kmeans(
    points: Tensor, n_clusters: int, rng: np.random.Generator, n_init: int = 1, max_iter: int = 100
) -> KMeansResult:
    """Cluster `points` `n_init` times, and return every clustering rather than only the best."""
    origin = points.mean(dim=0)
    points = points - origin
    centroids = _initialize_centroids(points, min(n_clusters, len(points)), rng, n_init)
    # A column of ones lets one matrix product add the centroids' norms, and another count points.
    padded = pad(points, (0, 1), value=1)
    # Distances are (n_clusters, n_points), so that the minimum over the few clusters vectorizes.
    padded_transposed = padded.T.contiguous()
    tolerance = _RELATIVE_TOLERANCE * (points.norm() / points.numel() ** 0.5)
    for init_slice in make_row_slices(n_init, len(points) * n_clusters, points.device, min_rows=1):
        _run_lloyd_(centroids[init_slice], padded, padded_transposed, tolerance, max_iter)
    labels = [find_nearest_centroids(points, init_centroids) for init_centroids in centroids]
    return KMeansResult(centroids + origin, torch.stack(labels))


def find_nearest_centroids(points: Tensor, centroids: Tensor) -> Tensor:
    """Return the index of the nearest row of `centroids` for each row of `points`."""
    squared_norms = centroids.square().sum(dim=1)
    return find_row_minima(torch.addmm(squared_norms, points, centroids.T, alpha=-2))


def _run_lloyd_(
    centroids: Tensor, padded: Tensor, padded_transposed: Tensor, tolerance: Tensor, max_iter: int
) -> None:
    """Update `centroids` (n_init, n_clusters, n_dims) in place. An empty cluster does not move."""
    active_inits = torch.arange(len(centroids), device=centroids.device)
    for _ in range(max_iter):
        current = centroids[active_inits]
        coefficients = torch.cat([-2 * current, current.square().sum(dim=2, keepdim=True)], dim=2)
        distances = coefficients @ padded_transposed
        membership = distances.eq_(distances.amin(dim=1, keepdim=True))
        sums = membership @ padded
        sizes = sums[..., -1:]
        updated = torch.where(sizes > 0, sums[..., :-1] / sizes, current)
        centroids[active_inits] = updated
        largest_updates = (updated - current).abs().flatten(1).amax(dim=1)
        active_inits = active_inits[largest_updates > tolerance]
        if len(active_inits) == 0:
            break


def _initialize_centroids(
    points: Tensor, n_clusters: int, rng: np.random.Generator, n_init: int
) -> Tensor:
    """Run greedy k-means++: of several candidates per step, keep the one with the least inertia."""
    device = points.device
    squared_norms = points.square().sum(dim=1, keepdim=True)
    ones = torch.ones_like(points[:, :1])
    left_factor = torch.cat([-2 * points, squared_norms, ones], dim=1)
    right_factor = torch.cat([points, ones, squared_norms], dim=1).T.contiguous()

    def compute_squared_distances(rows: Tensor) -> Tensor:
        return (left_factor[rows] @ right_factor).clamp_(min=0)

    init_indices = torch.arange(n_init, device=device)
    centroid_rows = [to_index_tensor(rng.integers(len(points), size=n_init), device)]
    costs = compute_squared_distances(centroid_rows[0])
    n_candidates = 2 + int(math.log(n_clusters))
    for quantiles in to_float_tensor(rng.random((n_clusters - 1, n_init, n_candidates)), device):
        candidates = find_weighted_quantile_indices(costs, quantiles)
        candidate_costs = torch.minimum(compute_squared_distances(candidates), costs[:, None])
        best = candidate_costs.sum(dim=2).argmin(dim=1)
        centroid_rows.append(candidates[init_indices, best])
        costs = candidate_costs[init_indices, best]
    return points[torch.stack(centroid_rows, dim=1)]
