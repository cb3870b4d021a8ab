"""Sketching: a sample of cells that overrepresents small batches and rare populations."""

import numpy as np
import torch
from torch import Tensor

from mnnlab.core.device import to_float_tensor, to_index_tensor, to_numpy
from mnnlab.core.groups import average_by_group
from mnnlab.core.kmeans import fit_kmeans
from mnnlab.core.knn import find_knn
from mnnlab.core.sampling import sample_groups

_MIN_CELLS_PER_BATCH = 150
_OVERSAMPLING_FACTOR = 8
_N_LANDMARKS = 48
_LANDMARK_TRAINING_CELLS = 2000


def sample_sketch(
    points: np.ndarray,
    batches: np.ndarray,
    size: int,
    rng: np.random.Generator,
    device: torch.device,
) -> np.ndarray:
    """Sample about `size` rows, or more if there are many batches. Return ascending indices.

    A batch's quota is proportional to the square root of its size. Within a batch, cells are drawn
    by the weights of `_compute_sampling_weights`.
    """
    sizes = np.bincount(batches)
    quotas = size * np.sqrt(sizes) / np.sqrt(sizes).sum()
    quotas = np.maximum(quotas, _MIN_CELLS_PER_BATCH).astype(int)
    if len(batches) <= size or (sizes <= quotas).all():
        return np.arange(len(batches))

    candidate_rows = sample_groups(batches, _OVERSAMPLING_FACTOR * quotas, rng)
    candidate_batches = batches[candidate_rows]
    candidates = to_float_tensor(points[candidate_rows], device)
    codes = to_index_tensor(candidate_batches, device)
    candidates -= average_by_group(candidates, codes, len(sizes))[codes]
    weights = _compute_sampling_weights(candidates, rng)

    # Sorting by exponential variates divided by weights samples without replacement.
    order = np.lexsort((rng.exponential(size=len(weights)) / weights, candidate_batches))
    sorted_batches = candidate_batches[order]
    ranks_in_batch = np.arange(len(order)) - np.searchsorted(sorted_batches, sorted_batches)
    return np.sort(candidate_rows[order[ranks_in_batch < quotas[sorted_batches]]])


def _compute_sampling_weights(points: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Upweight points that are far from their k-means landmark, or share it with few others."""
    training_rows = rng.permutation(len(points))[:_LANDMARK_TRAINING_CELLS]
    training_points = points[to_index_tensor(training_rows, points.device)]
    landmarks = fit_kmeans(training_points, _N_LANDMARKS, rng, max_iter=2)[0][0]
    distances, indices = find_knn(points, landmarks, 1)
    landmark_codes = indices[:, 0]
    distance_weights = distances[:, 0].square() / distances.square().mean().clamp(min=1e-30)
    rarity_weights = len(points) / _N_LANDMARKS / torch.bincount(landmark_codes)[landmark_codes]
    return to_numpy(distance_weights + rarity_weights)
