"""Step 1: merge indistinguishable batches, and combine small batches into batch groups.

Batches are compared by the Mahalanobis distance between their means, under the within-batch
covariance, so that a difference in cell type composition contributes little.
"""

import numpy as np
import torch
from torch import Tensor

from mnnlab.core.device import to_index_tensor, to_numpy
from mnnlab.core.group_merging import MIN_CELLS_TO_MERGE, merge_similar_groups
from mnnlab.core.groups import average_by_group
from mnnlab.data.groups import Groups
from mnnlab.methods.mnnet.denoising import compute_second_moment, compute_whitening_matrix

_COVARIANCE_CELL_COUNT = 10_000
_MAX_MERGE_Z_SCORE = 5
_TARGET_GROUP_SIZE = 800
_MIN_GROUP_COUNT = 4
_MAX_OVERLAP_DISTANCE = 7.0


def merge_equivalent_batches(points: Tensor, batches: Tensor) -> np.ndarray:
    """Return each cell's merged batch, coded by decreasing size.

    Batches whose means differ only by sampling noise get the same code.
    """
    sizes = torch.bincount(batches)
    n_batches = len(sizes)
    stride = max(1, len(points) // max(_COVARIANCE_CELL_COUNT, MIN_CELLS_TO_MERGE * n_batches))
    means = average_by_group(points, batches, n_batches)
    residuals = points[::stride] - means[batches[::stride]]
    whitening = compute_whitening_matrix(compute_second_moment(residuals), floor=0).to(points)
    variances = average_by_group((residuals @ whitening).square(), batches[::stride], n_batches)
    # A χ² statistic divided by its d degrees of freedom has mean 1 and variance 2 / d.
    threshold = 1 + _MAX_MERGE_Z_SCORE * (2 / points.shape[1]) ** 0.5
    merged_codes = merge_similar_groups(
        to_numpy(means @ whitening), to_numpy(variances), to_numpy(sizes), threshold
    )
    return Groups.from_series(merged_codes[to_numpy(batches)]).codes


def assign_batch_groups(points: Tensor, batches: Tensor) -> Tensor:
    """Return each cell's batch group, coded by decreasing size.

    Small overlapping batches are clustered and paired together. A small batch alone has too few
    cells to resolve its clusters, or to offer each cell of another batch a same-subtype partner.
    """
    sizes = to_numpy(torch.bincount(batches)).astype(float)
    n_batches = len(sizes)
    distances = _compute_batch_distances(points, batches, n_batches)
    group_codes = np.arange(n_batches)
    for _ in range(n_batches - _MIN_GROUP_COUNT):
        has_overlap = distances.min(axis=1) < _MAX_OVERLAP_DISTANCE
        candidates = np.flatnonzero((sizes < _TARGET_GROUP_SIZE) & has_overlap)
        if len(candidates) == 0:
            break
        source = candidates[sizes[candidates].argmin()]
        # Penalize size: a large group is central among its batches, and would absorb all others.
        costs = distances[source] * np.sqrt(1 + sizes / _TARGET_GROUP_SIZE)
        target = np.where(distances[source] < _MAX_OVERLAP_DISTANCE, costs, np.inf).argmin()
        linkage = np.average(distances[[source, target]], axis=0, weights=sizes[[source, target]])
        distances[target] = distances[:, target] = linkage
        distances[source] = distances[:, source] = np.inf
        sizes[target] += sizes[source]
        group_codes[group_codes == source] = target
    # Pairs only connect different groups, so an isolated group is split to pair its own batches.
    for isolated_group in np.flatnonzero(distances.min(axis=1) >= _MAX_OVERLAP_DISTANCE):
        member_batches = np.flatnonzero(group_codes == isolated_group)
        group_codes[member_batches[1::2]] += n_batches
    cell_groups = Groups.from_series(group_codes[to_numpy(batches)])
    return to_index_tensor(cell_groups.codes, batches.device)


def _compute_batch_distances(points: Tensor, batches: Tensor, n_batches: int) -> np.ndarray:
    """Compute the Mahalanobis distances between batch means, with an infinite diagonal."""
    means = average_by_group(points, batches, n_batches)
    whitening = compute_whitening_matrix(compute_second_moment(points - means[batches]), floor=0)
    whitened_means = means.double() @ whitening
    distances = to_numpy(torch.cdist(whitened_means, whitened_means))
    np.fill_diagonal(distances, np.inf)
    return distances
